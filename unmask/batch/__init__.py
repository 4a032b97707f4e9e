"""Offline jobs: a file of prompts in, a file of answers out, on one machine or on Ray."""

from unmask.batch.dataset import Generate

__all__ = ["Generate"]
