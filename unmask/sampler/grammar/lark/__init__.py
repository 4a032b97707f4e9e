"""llguidance's Lark: `syntax` reads it, `earley` and `terminals` follow its parser and lexer, and `ends` checks it."""
