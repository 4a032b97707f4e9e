"""For working with reasoning models: a chat that remembers thoughts, and the boxed answer of a reply."""

from unmask.reasoning.boxed import boxed_answer
from unmask.reasoning.ledger import Ledger, Turn

__all__ = ["Ledger", "Turn", "boxed_answer"]
