"""Model folders, the loader, shared layers, and one short file per family."""
