"""The parts of scripts/train_demo.py. `samples` and `odds` are for `demo`, and `reasoning*` for `demo-reasoning`."""
