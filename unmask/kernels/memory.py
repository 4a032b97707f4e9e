"""How much memory a device has left."""

import sys

import torch


def free_memory(device: torch.device, usable_share: float = 1.0) -> int:
    """Bytes that can still be allocated. On a GPU, until `usable_share` of its whole memory is in use."""
    if device.type == "meta":
        return sys.maxsize
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free - int(total * (1 - usable_share))
    import psutil  # a GPU run does without it

    return psutil.virtual_memory().available
