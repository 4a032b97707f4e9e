"""Tiny masked language models, made by transformers."""

import pytest
import torch

# With the biases that the published model lacks.
MODERNBERT = {"num_hidden_layers": 3, "local_attention": 12, "norm_bias": True, "attention_bias": True}
MODERNBERT |= {"classifier_bias": True} | {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}


@pytest.fixture(scope="session")
def masked_lms(tmp_path_factory):
    """{model type: (folder, transformers' model)}. Every weight is random, norms and biases included."""
    from transformers import AutoConfig, AutoModelForMaskedLM

    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 258}
    made = {}
    for kind, tied in (("bert", False), ("roberta", True), ("modernbert", True)):
        own = MODERNBERT if kind == "modernbert" else {"num_hidden_layers": 2}
        config = AutoConfig.for_model(kind, num_attention_heads=4, tie_word_embeddings=tied, **sizes, **own)
        model, generator = AutoModelForMaskedLM.from_config(config).eval(), torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.data.normal_(0, 0.3, generator=generator)
        made[kind] = tmp_path_factory.mktemp("models") / kind, model
        model.config.update(
            {"mask_token_id": 319, "eos_token_id": model.config.eos_token_id or 1}
        )  # it has no tokenizer
        model.save_pretrained(made[kind][0])
    return made
