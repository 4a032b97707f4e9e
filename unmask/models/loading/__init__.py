"""From a model's folder to weights in a backend's layout, and back to a quantized checkpoint."""
