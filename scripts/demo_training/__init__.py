"""The parts of scripts/train_demo.py. Only `samples` and `odds` know the tasks."""
