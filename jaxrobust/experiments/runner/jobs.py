"""Work for the spare cores. It must be XLA's, since Python holds its lock and jax's settings belong to a thread."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# More jobs at once would take much memory, and the one thread that prepares them could not keep up.
CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

_waiting: dict["Job[Any]", float] = {}  # Each has its cost.
_taking, _spare_cores = threading.Lock(), threading.Semaphore(CORES - 1)


class Job(Generic[T]):
    """Work that begins once a core is spare, or else when its result is asked for.

    A thread that waits for one job does others meanwhile, so no core is idle and no two threads share one. The job
    with the highest `cost` goes first, so that the cores finish together.
    """

    def __init__(self, work: Callable[[], T], cost: float = 0.0) -> None:
        self._work, self._outcome = work, Future[T]()
        with _taking:
            _waiting[self] = cost
        if _spare_cores.acquire(blocking=False):
            threading.Thread(target=_use_spare_core, name="jaxrobust").start()

    def result(self) -> T:
        with _taking:
            is_mine = _waiting.pop(self, None) is not None
        if is_mine:
            self._do()
        while not self._outcome.done() and _do_next():
            pass
        return self._outcome.result()

    def _do(self) -> None:
        try:
            self._outcome.set_result(self._work())
        except Exception as error:
            self._outcome.set_exception(error)
        finally:
            self._outcome.cancel()  # After Ctrl-C there is no outcome, and nobody may wait for one.


def _do_next() -> bool:
    with _taking:
        if not _waiting:
            return False
        job = max(_waiting, key=_waiting.__getitem__)
        del _waiting[job]
    job._do()
    return True


def _use_spare_core() -> None:
    try:
        while threading.main_thread().is_alive() and _do_next():  # A process that ends begins no more.
            pass
    finally:
        _spare_cores.release()
