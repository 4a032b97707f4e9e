"""Several engines on Ray Serve, behind one listener. It needs the `serve` and `ray` extras."""
