"""Offline jobs: a file of prompts in, a file of answers out."""

from unmask.batch.ray_data import Generate

__all__ = ["Generate"]
