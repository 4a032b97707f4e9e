"""llama.cpp's grammar format: `syntax` reads it, `lexemes` finds what a lexer may match, and `lark` writes it."""
