"""Running a task for each input, on this machine's cores or on a Dask cluster.

Either way, an input that takes its worker down fails alone.
"""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack

from edge.console import note
from edge.contracts.errors import PolarpulseError
from host.reprocess.archive import Input
from host.reprocess.job import InputResult, failure

Task = Callable[[Input], InputResult]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_this_machine(task: Task, inputs: Sequence[Input], workers: int) -> Iterator[InputResult]:
    """Outcomes as they come. Each worker is a pool of its own, as a pool that loses one fails every task."""
    if min(workers, len(inputs)) <= 1:
        yield from map(task, inputs)
        return
    waiting = deque(inputs)
    running: dict[Future[InputResult], tuple[Input, ProcessPoolExecutor]] = {}
    with ExitStack() as pools:

        def start_next(pool: ProcessPoolExecutor | None = None) -> None:
            if waiting:
                context, part = multiprocessing.get_context("spawn"), waiting.popleft()
                pool = pool or pools.enter_context(ProcessPoolExecutor(1, context, _end_with_parent))
                running[pool.submit(task, part)] = part, pool

        for _ in range(workers):
            start_next()
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                part, pool = running.pop(future)
                has_died = isinstance(future.exception(), BrokenProcessPool)
                start_next(None if has_died else pool)
                yield _died(part) if has_died else future.result()


def _end_with_parent() -> None:
    """The workers of a killed command would otherwise wait for tasks for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def on_cluster(task: Task, inputs: Sequence[Input], scheduler: str) -> Iterator[InputResult]:
    from distributed import Client, KilledWorker, as_completed

    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PolarpulseError(
            f"{scheduler}: no Dask scheduler answers there ({error}); give the address that `dask scheduler` "
            "prints, such as tcp://10.0.0.5:8786"
        ) from None
    with client:
        if not client.nthreads():
            note(f"{scheduler}: has no workers yet; waiting for one.")
        # The task holds the model, which so travels once to each worker. None is pure: files change.
        shared = client.submit(_itself, task, pure=False)
        parts = dict(zip(client.map(_apply, inputs, task=shared, pure=False), inputs, strict=True))
        for future in as_completed(parts, loop=client.loop):
            part = parts.pop(future)
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = _died(part)
            # A cluster that goes away, or a worker without polarpulse.
            except Exception as error:
                outcome = failure(part.name, part.path, error)
            yield outcome


def _itself(task: Task) -> Task:
    return task


def _apply(part: Input, task: Task) -> InputResult:
    return task(part)


def _died(part: Input) -> InputResult:
    message = f"{part.path}: its worker died, perhaps for want of memory; run again with fewer workers"
    return InputResult(part.name, "failed", message=message)
