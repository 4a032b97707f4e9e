"""An OpenAI-compatible HTTP server. Only `config` imports without the `serve` extra."""
