"""The options of an engine and of a request, each declared once. Nothing here imports torch."""
