"""Typed decisions: a state and questions go in, and a probability for every allowed answer comes out."""

from unmask.decisions.decide import decide
from unmask.decisions.schema import DecisionRequest

__all__ = ["DecisionRequest", "decide"]
