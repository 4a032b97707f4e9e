"""An OpenAI-compatible HTTP server. Only `config` and `access` import without the `serve` extra."""
