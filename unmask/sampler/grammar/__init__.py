"""Structured output: compiles a request's grammar, and follows each of its answers with a parser."""
