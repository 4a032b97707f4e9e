"""Tool calls: what the model is shown, what it may write, and how its calls are read back."""
