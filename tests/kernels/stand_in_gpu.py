"""Drives the real launcher and the real compiler over a driver that runs nothing: python -m tests.kernels.stand_in_gpu

It prints one line of JSON with what it saw. It needs a process in which TRITON_INTERPRET is not set.
"""

import json
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from bench.gpu.compiler import Compiler
from unmask import EngineConfig
from unmask.engine.worker.first_start import compile_ahead, rehearse
from unmask.kernels.select import select_kernels
from unmask.kernels.triton.compiling import CompileError
from unmask.kernels.triton.launch import Launcher
from unmask.models.loading.folder import ModelFolder


class Device(str):
    """A GPU to the launcher, and the meta device to PyTorch."""

    type = "cuda"


class Driver(Compiler):
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
        load_binary=lambda *_: (None, "function", 0, 0, 1024),
    )

    def launcher_cls(self, source, metadata):
        return lambda *_: self.launched.append(metadata.hash)


@triton.jit
def _unassemblable(x):
    tl.store(x, tl.inline_asm_elementwise("nonsense $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))


def failure(launch):
    try:
        with launch() as launcher:
            launcher(_unassemblable, (1,), torch.empty(1, dtype=torch.int32, device="meta"))
    except CompileError as error:
        return str(error)


def main():
    kernels, threads = select_kernels("meta", "bfloat16", "triton"), []
    triton.runtime.driver.set_active(driver := Driver(kernels.launch.target))
    triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread().name)
    torch.cuda.device = nullcontext
    kernels.launch = launcher = Launcher(Device("meta"), driver.target)
    seen = {"failures": [failure(launcher.ahead), failure(lambda: nullcontext(launcher))]}

    start = ModelFolder.find("demo"), kernels, EngineConfig(max_num_batched_tokens=64, max_num_seqs=4)
    compile_ahead(*start)
    seen["ahead"], threads[:] = threads[:], []
    rehearse(*start)
    seen |= {"afterwards": threads[:], "launched": len(set(driver.launched))}

    driver.launched.clear()
    kernels.rms_norm(torch.empty(3, 700, dtype=kernels.dtype, device="meta"), None, 1e-6)
    print(json.dumps(seen | {"late": threads, "launched late": len(driver.launched)}))


if __name__ == "__main__":
    main()
