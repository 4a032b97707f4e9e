"""The program of each tensor-parallel rank above 0: it loads a shard, then repeats every forward of rank 0.

On its socket it gets the arguments of `follow`, sends None once loaded, gets None when all ranks have loaded, and then
gets one message for each part of a forward, update, sleep or waking. All that it sends after that is the reason for
its failure.
"""

import os
import sys
import threading
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from unmask.config.engine import EngineConfig
from unmask.engine.weights import WeightControl
from unmask.engine.worker.memory_check import require_room
from unmask.engine.worker.packing import Packed
from unmask.engine.worker.parallel import Group
from unmask.engine.worker.read_rows import ReadRows
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.start import kernels_for
from unmask.engine.worker.warm_up import make_ready
from unmask.errors import GenerationError, ModelError, ParameterError
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder


def follow(link: Connection, group: Group, config: EngineConfig, folder: ModelFolder, threads: int) -> None:
    torch.set_num_threads(threads)
    kernels = kernels_for(replace(config, device=str(group.device)), folder)
    if kernels.device.type == "cuda":
        torch.cuda.set_device(kernels.device)
    require_room(folder, kernels, config)
    model = load_model(folder, kernels, config, group.shard)
    link.send(None)
    link.recv()
    group.connect()
    runner = Runner(model, config, banned=-1, head=False)
    make_ready(runner, config, group.min)
    weights = WeightControl(runner)
    with torch.inference_mode():
        while True:
            if callable(message := link.recv()):
                message(weights)
                group.min(0)  # Rank 0 waits for this.
            elif not isinstance(message, ReadRows | None):
                begun = runner.execute(_with_vectors(runner, group, *message))
            else:  # A second part is not waited for, since Ctrl-C may stop rank 0 before it.
                runner.execute_rest(begun, message)


def _with_vectors(runner: Runner, group: Group, packed: Packed, lengths: dict[int, int]) -> Packed:
    """Receives the forward's vectors from rank 0. `lengths` has the length of each run of them, by its first row."""
    if not lengths:
        return packed
    room = runner.hidden.new_empty(sum(lengths.values()), runner.model.hidden_size)
    runs = group.broadcast(room).split_with_sizes(list(lengths.values()))
    return replace(packed, vectors=list(zip(lengths, runs, strict=True)))


def _exit_with(parent: int) -> None:
    """Ends this process when rank 0 has. A closed socket would go unnoticed during a load or inside a collective."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    link = Connection(descriptor)
    try:
        follow(link, *link.recv())
    except (ModelError, ParameterError) as error:
        link.send(str(error))
    except Exception as error:  # noqa: BLE001 - rank 0 raises it
        if isinstance(error, GenerationError | EOFError | ConnectionError):
            time.sleep(1)  # most likely another rank has died, and that is the cause to report
        traceback.print_exc()
        link.send(f"{type(error).__name__}: {error}")
    finally:
        os._exit(1)  # an orderly exit would wait for the other ranks


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
