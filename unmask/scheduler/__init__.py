"""Continuous batching over paged KV. It works on integers and lists, and knows nothing of tensors or diffusion."""
