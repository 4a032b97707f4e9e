"""Checks llguidance's Lark: `syntax` reads it, `earley` and `terminals` follow it, and `ends` looks for dead ends."""
