"""llama.cpp as a peer: a Llama checkpoint as GGUF, and all requests in one batch through the C API."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file

from bench.peers.smollm import Generate, Tokens

SEQUENCES, CONTEXT, BATCH = 16, 512, 2048  # the context is each sequence's
announce = cache(print)  # once
QUANTIZED = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def write_gguf(folder: Path, path: Path, half: bool) -> None:
    """Without a tokenizer, since prompts are token ids."""
    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_dim)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored, tensor in load_file(folder / "model.safetensors").items():
        name = names.get_name(stored, try_suffixes=(".weight",))
        if stored.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(name, (tensor.half() if half and tensor.ndim == 2 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(source: Path, kind: str) -> Path:
    """As llama-quantize writes it by default."""
    target, options = source.with_stem(kind), llama_cpp.llama_model_quantize_default_params()
    options.ftype = QUANTIZED[kind]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), options):
        raise SystemExit(f"llama.cpp could not quantize to {kind}")
    return target


@contextmanager
def open_context(folder: Path, kind: str, flash_attention: bool, sequences: int) -> Iterator[tuple[Any, Any, int]]:
    """Loads the checkpoint. Gives llama.cpp's context, an empty batch, and the size of the vocabulary."""
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode()
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and "AVX2 = 1" not in features:
        raise SystemExit(f"llama.cpp was built without AVX2, so it is no fair peer; build it here. It has: {features}")
    announce(f"llama-cpp-python {llama_cpp.__version__}, {features}")
    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory())) / "model.gguf"
        write_gguf(folder, path, half=kind != "f32")
        path = quantized(path, kind) if kind in QUANTIZED else path
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())):
            raise SystemExit(f"llama.cpp could not load the {kind} model")
        stack.callback(llama_cpp.llama_model_free, model)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = sequences * CONTEXT, sequences, BATCH
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash_attention)
        if not (context := llama_cpp.llama_init_from_model(model, options)):
            raise SystemExit("llama.cpp could not make a context")
        stack.callback(llama_cpp.llama_free, context)
        batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        stack.callback(llama_cpp.llama_batch_free, batch)
        yield context, batch, llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))


@contextmanager
def open_peer(folder: Path, kind: str, flash_attention: bool) -> Iterator[Generate]:
    with open_context(folder, kind, flash_attention, SEQUENCES) as (context, batch, vocabulary):

        def step(sequences: Tokens, starts: list[int]) -> list[int]:
            """Runs each sequence from its start, all in one batch, and returns their next tokens."""
            row, lasts = 0, []
            for number, (tokens, start) in enumerate(zip(sequences, starts, strict=True)):
                for position in range(start, len(tokens)):
                    batch.token[row], batch.pos[row] = tokens[position], position
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
                    batch.logits[row] = position == len(tokens) - 1
                    row += 1
                lasts.append(row - 1)
            batch.n_tokens = row
            if status := llama_cpp.llama_decode(context, batch):
                raise SystemExit(f"llama_decode returned {status}")
            logits = (llama_cpp.llama_get_logits_ith(context, last) for last in lasts)
            return [int(np.ctypeslib.as_array(pointer, (vocabulary,)).argmax()) for pointer in logits]

        def generate(prompts: Tokens, count: int) -> Tokens:
            assert sum(map(len, prompts)) <= BATCH
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            sequences, starts = [list(prompt) for prompt in prompts], [0] * len(prompts)
            for _ in range(count):
                following, starts = step(sequences, starts), [len(tokens) for tokens in sequences]
                for tokens, token in zip(sequences, following, strict=True):
                    tokens.append(token)
            return [tokens[-count:] for tokens in sequences]

        yield generate
