"""OpenAI's request and response bodies, with no web framework: the server and batch files share them."""
