"""The step loop and the public API around it."""
