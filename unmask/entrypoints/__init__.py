"""`LLM` and `AsyncLLM`, which drive an engine for Python programs."""
