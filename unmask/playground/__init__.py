"""A web page on which to watch models denoise, reason and decide."""
