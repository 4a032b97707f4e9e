"""One module per family. Each lists its `Family` records in `FAMILIES`, which is all the registration it needs."""
