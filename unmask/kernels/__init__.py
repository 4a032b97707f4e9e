"""One kernel interface with three backends: triton, cpu and reference."""
