"""One module or package per family. Each lists its `Family` records in `FAMILIES`, and needs no other registration.

fast_dllm.py is the plainest to follow. See llada.py for other tensor names or config keys, llada2.py for experts or a
fused projection, dream.py for logits that predict the next position, a2d.py for variants or a quota of its own, and
bert/ for layers of its own. d2f.py and hybrid.py are ways of decoding that several families share, and
idlm.py is reached through sdar.py, whose model type it has.

To check a family, put a tiny checkpoint and its reference outputs in tests/data, where the tests find it.
"""
