"""llguidance's Lark: `syntax` and `regexes` read it, `earley` and `terminals` follow it, and `ends` finds dead ends."""
