"""Shows that a grammar in llguidance's Lark has no dead end, or refuses it.

`syntax`, `parameters`, `regexes` and `terminals` read the grammar. `automata` and `lexer` work out what can follow each
terminal in llguidance's lexer, and `parts` which terminals can meet there. `ends` puts these together, after
`faults` and `misread` have refused what llguidance gets wrong.
"""
