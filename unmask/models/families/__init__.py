"""One module per family. Each lists its `Family` records in `FAMILIES`, which is all the registration it needs.

fast_dllm.py is the plainest to follow. See llada.py for other tensor names or config keys, llada2.py for experts or a
fused projection, dream.py for logits that predict the next position, a2d.py for variants or a quota of its own, and
bert/ for layers of its own.

To check a family, put a tiny checkpoint and its reference outputs in tests/data, and add it to `FOLDERS` in
tests/families/support.py and to `TRAITS` in tests/decoders/test_against_dense.py.
"""
