"""Runs an engine on a thread of its own, and hands its outputs to event loops."""

import asyncio
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Self, TypeVar
from weakref import WeakSet

from unmask.config.engine import EngineConfig
from unmask.engine.engine import Engine
from unmask.engine.output.records import EngineStats, RequestOutput
from unmask.engine.request import ParentRequest
from unmask.engine.weights import CLOSED
from unmask.entrypoints.changes import PendingChanges
from unmask.errors import EngineDeadError, EngineSleepingError, ParameterError
from unmask.heap import GarbageLimit, frozen_heap, full_collections_postponed

logger = logging.getLogger(__name__)

DRAFT_BACKLOG = 1024  # drafts kept for a reader that has fallen behind, over all its answers
WATCH_SECONDS = 0.1  # between two looks at the tensor-parallel ranks
STUCK_SECONDS = 10  # after which `close` stops waiting for a step that has lost a rank

T = TypeVar("T")


class Outputs:
    """The outputs of requests that were submitted together, each with its request's number. Closing aborts them.

    An output holds all that came before it, so a slow reader skips to the newest and never holds the engine up.
    """

    def __init__(self, parents: Sequence[ParentRequest], abort: Callable[["Outputs"], object]) -> None:
        self.loop = asyncio.get_running_loop()
        self.ids = [parent.id for parent in parents]
        drafts = sum(len(parent.answers) for parent in parents if parent.report == "drafts")
        self._backlog = max(DRAFT_BACKLOG // drafts, 1) if drafts else 1
        self._abort = abort
        self._unread: dict[int, deque[RequestOutput]] = {}
        self._unfinished = len(parents)
        self._error: Exception | None = None
        self._arrived = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unfinished:
            self._abort(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, RequestOutput]:
        while not self._unread:
            if not self._unfinished:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        number = next(iter(self._unread))
        queue = self._unread.pop(number)
        output = queue.popleft()
        if queue:
            self._unread[number] = queue
        return number, output

    def put(self, number: int, news: RequestOutput | Exception) -> None:
        if isinstance(news, Exception):
            self._error = news
        else:
            self._unread.setdefault(number, deque(maxlen=self._backlog)).append(news)
            self._unfinished -= news.finished
        self._arrived.set()


Delivery = tuple[Outputs, int, RequestOutput | Exception]


class EngineThread:
    """Any thread may call the public methods. They take effect between two steps, in the order of the calls."""

    engine: Engine
    stats: EngineStats  # as of the last step, so that reading it never waits for a forward

    def __init__(self, config: EngineConfig) -> None:
        self.failure: str | None = None  # why it takes no more requests
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._inbox_lock = threading.Lock()  # nothing enters the inbox once `failure` is set
        self._readers: dict[str, tuple[Outputs, int]] = {}
        self._outbox: list[Delivery] = []
        self._submitted: WeakSet[Outputs] = WeakSet()  # those still in the inbox too
        self._changes = PendingChanges()
        self._until_closed = ExitStack()
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(config, loaded), name="unmask-engine", daemon=True)
        self._thread.start()
        loaded.result()
        self._watcher = threading.Thread(target=self._watch, name="unmask-engine-watch", daemon=True)
        if config.tensor_parallel_size > 1:
            self._watcher.start()

    def submit(self, parents: Sequence[ParentRequest], caller: object = None, hold: object = None) -> Outputs:
        """Starts requests. The scheduler shares the engine among callers, and by default each submission is one."""
        outputs = Outputs(parents, lambda outputs: self._send_ending(partial(self._abort_all, outputs)))
        with self._inbox_lock:
            self._submitted.add(outputs)
        if not self._send(partial(self._changes.start, partial(self._add, parents, outputs, caller or outputs), hold)):
            raise EngineDeadError(self.failure)
        return outputs

    def abort(self, request_id: str) -> None:
        self._send_ending(partial(self._abort, request_id))

    async def change(self, make: Callable[[], T]) -> T:
        """Calls `make` on the engine's thread, once the earlier requests have finished and before later ones start."""
        result: Future[T] = Future()
        if not self._send(partial(self._changes.add, make, result)):
            raise EngineDeadError(self.failure)
        return await asyncio.wrap_future(result)

    @contextmanager
    def holding(self) -> Iterator[object]:
        """Gives a hold. No change is made between the requests that are submitted with it inside the block."""
        hold, holds = object(), self._changes.holds
        self._send(partial(self._changes.start, partial(holds.add, hold)))
        try:
            yield hold
        finally:
            self._send_ending(partial(holds.discard, hold))

    def freeze_heap(self) -> None:
        self._send(partial(self._until_closed.enter_context, frozen_heap()))

    def close(self) -> None:
        self._send(partial(self._fail, CLOSED))
        (self._watcher if self._watcher.ident else self._thread).join()

    def _send(self, command: Callable[[], object]) -> bool:
        with self._inbox_lock:
            if self.failure is None:
                self._inbox.put(command)
            return self.failure is None

    def _send_ending(self, command: Callable[[], object]) -> None:
        self._send(partial(self._changes.end, command))

    def _run(self, config: EngineConfig, loaded: Future[None]) -> None:
        # The model loads on this thread too, since a second set of OpenMP workers would slow down the first.
        try:
            self.engine = Engine(config)
            self.stats = self.engine.stats()
        except BaseException as error:  # noqa: BLE001 - raised again by the constructor
            return loaded.set_exception(error)
        loaded.set_result(None)
        try:
            self._serve()
        except BaseException as error:  # whatever it is, the callers must not wait for ever
            logger.exception("The engine has failed")
            cause = self.engine.failure or f"{type(error).__name__}, whose cause is in the log"
            self._fail(f"the engine has failed: {cause}")
        while not self._inbox.empty():
            self._inbox.get()()
        self._until_closed.close()
        self._changes.fail(self.failure)
        self._outbox += [(*reader, EngineDeadError(self.failure)) for reader in self._readers.values()]
        self._deliver()
        self.engine.close(failed=self.failure != CLOSED)

    def _watch(self) -> None:
        """Fails the requests when a rank dies, without the engine's thread, which may be idle or stuck on the GPU."""
        while self._thread.is_alive() and not self.engine.failure:
            self._thread.join(WATCH_SECONDS)
        if self.failure is None:
            logger.error("The engine has failed: %s", self.engine.failure)
            self._fail(f"the engine has failed: {self.engine.failure}")
            with self._inbox_lock:
                for outputs in self._submitted:
                    with suppress(RuntimeError):  # its loop has closed
                        outputs.loop.call_soon_threadsafe(outputs.put, 0, EngineDeadError(self.failure))
        self._thread.join(STUCK_SECONDS)

    def _serve(self) -> None:
        garbage = GarbageLimit()
        while self.failure is None:
            self._inbox.get()()  # An idle engine waits here.
            with full_collections_postponed():
                self._turn()
                while self.engine.has_work and self.failure is None:
                    self._turn()
                    garbage.check()

    def _turn(self) -> None:
        """Runs the commands that have come, and then one step."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        if self.engine.has_work and self.failure is None:
            self._publish()  # requests that have come or gone show before a long forward
            for output in self.engine.step():
                self._route(output)
        self._publish()
        if self.failure is None and self._changes.make_if_idle(self.engine):
            self._publish()

    def _fail(self, reason: str) -> None:
        with self._inbox_lock:
            self.failure = self.failure or reason
            self._inbox.put(lambda: None)  # wakes an idle engine

    def _add(self, parents: Sequence[ParentRequest], outputs: Outputs, caller: object) -> None:
        for number, parent in enumerate(parents):
            try:
                if self.failure:
                    raise EngineDeadError(self.failure)
                self.engine.add(parent, caller=caller)
            except (ParameterError, EngineDeadError, EngineSleepingError) as error:
                self._outbox.append((outputs, number, error))
                return
            self._readers[parent.id] = outputs, number

    def _abort(self, request_id: str) -> None:
        if self.failure is None and (output := self.engine.abort(request_id)):
            self._route(output)

    def _abort_all(self, outputs: Outputs) -> None:
        for request_id in outputs.ids:
            if request_id in self._readers and self._readers[request_id][0] is outputs:
                self._abort(request_id)

    def _route(self, output: RequestOutput) -> None:
        reader = self._readers.pop(output.request_id) if output.finished else self._readers[output.request_id]
        self._outbox.append((*reader, output))

    def _publish(self) -> None:
        self.stats = self.engine.stats()
        self._deliver()

    def _deliver(self) -> None:
        """Wakes each event loop once for a whole step."""
        by_loop: dict[asyncio.AbstractEventLoop, list[Delivery]] = defaultdict(list)
        for delivery in self._outbox:
            by_loop[delivery[0].loop].append(delivery)
        self._outbox = []
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_hand_over, deliveries)
            except RuntimeError:  # the loop has closed, so nobody is left to read
                for outputs, _, _ in deliveries:
                    self._abort_all(outputs)


def _hand_over(deliveries: list[Delivery]) -> None:
    for outputs, number, news in deliveries:
        outputs.put(number, news)
