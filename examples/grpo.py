"""GRPO for a masked diffusion model: PyTorch trains a small BERT to sort digits, and unmask rolls it out.

python examples/grpo.py --seed 0
"""

import argparse
from collections.abc import Iterator
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import BertConfig, BertForMaskedLM

from unmask import LLM, SamplingParams, Trajectory

DIGITS, LENGTH = 5, 4  # a prompt is LENGTH of the token ids below DIGITS
END, MASK = DIGITS, DIGITS + 1
PROMPTS, GROUP = 16, 8  # in one iteration: prompts, and answers to each
STEPS = 2  # denoising steps of an answer
UPDATES, CLIP = 2, 0.2  # of the weights, on one iteration's answers


def new_model() -> BertForMaskedLM:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    tokens = {"vocab_size": MASK + 1, "eos_token_id": END, "mask_token_id": MASK, "pad_token_id": None}
    config = BertConfig(**sizes, **no_dropout, **tokens, max_position_embeddings=2 * LENGTH, initializer_range=0.1)
    return BertForMaskedLM(config)


def replay(model: BertForMaskedLM, prompts: Tensor, trajectories: list[Trajectory]) -> Tensor:
    """The log-probability of each write under the model, given what its step saw: [answers, writes]."""
    positions = torch.tensor([each.positions for each in trajectories]) + LENGTH
    tokens = torch.tensor([each.token_ids for each in trajectories])
    steps = torch.tensor([each.steps for each in trajectories])
    blank = torch.cat([prompts, torch.full_like(prompts, MASK)], dim=1)
    # Without edits each position is written once, so a step sees the writes of earlier steps, and masks elsewhere.
    seen = torch.cat([blank.scatter(1, positions, tokens.where(steps < step, MASK)) for step in range(STEPS)])
    logits = model(seen).logits.unflatten(0, (STEPS, -1))[..., :MASK]  # the mask is never drawn
    return logits.log_softmax(-1)[steps, torch.arange(len(prompts))[:, None], positions, tokens]


def train(seed: int, iterations: int) -> Iterator[float]:
    """Yields each iteration's mean reward, which is the share of an answer's digits that are in their place."""
    torch.manual_seed(seed)
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    # A rule that goes by confidence would keep the likelier draws, and so bias the gradient.
    decoding = {"commit": "left_to_right", "steps": STEPS, "max_tokens": LENGTH, "ignore_eos": True}
    params = SamplingParams(n=GROUP, temperature=1.0, return_trajectory=True, **decoding)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with LLM(folder, dtype="float32", num_pages=PROMPTS * GROUP, seed=seed) as llm:
            for _ in range(iterations):
                prompts = torch.randint(DIGITS, (PROMPTS, LENGTH))
                outputs = llm.generate(prompts.tolist(), params, use_tqdm=False)
                answers = [answer for output in outputs for answer in output.outputs]
                prompts = prompts.repeat_interleave(GROUP, dim=0)

                right = torch.tensor([answer.token_ids for answer in answers]) == prompts.sort().values
                rewards = right.float().mean(1).view(PROMPTS, GROUP)
                advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
                advantages = advantages.view(-1, 1)

                trajectories = [answer.trajectory for answer in answers]
                drawn = torch.tensor([each.logprobs for each in trajectories])
                for _ in range(UPDATES):
                    ratio = (replay(model, prompts, trajectories) - drawn).exp()
                    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                    optimizer.zero_grad()
                    (-gain.mean()).backward()
                    optimizer.step()
                llm.update_weights(model.state_dict())
                yield rewards.mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=120)
    arguments, rewards = parser.parse_args(), []
    for number, reward in enumerate(train(arguments.seed, arguments.iterations), 1):
        rewards.append(reward)
        if number == 1 or number % 20 == 0:
            print(f"iteration {number}: reward {mean(rewards):.2f}")
            rewards.clear()
