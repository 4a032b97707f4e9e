"""The built-in logits processors, which change logits before a token is picked."""
