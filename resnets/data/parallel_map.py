"""Applies a function on every core: in threads at first, and in processes if threads are too slow.

A worker is a new interpreter that runs this module. `multiprocessing` would either run the user's
unguarded script again, or fork a process in which JAX has threads.
"""

import collections
import contextlib
import itertools
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any

import cloudpickle

from resnets import console

# Workers start once the consumer has waited this long in total, which is about what they cost.
WORKER_START_SECONDS = 1.0
_TASK_SIZE = 16  # A task has several items, which amortises its overhead.
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def count_cores() -> int:
    """Respects the affinity mask, and a container's CPU quota."""
    import joblib

    return joblib.cpu_count()


def start_module(name: str, variables: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """Runs a module in a new interpreter that has this one's import path."""
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | variables | {"PYTHONPATH": python_path}
    return subprocess.Popen([sys.executable, "-P", "-m", name], env=environment, **options)


def map_in_batches(
    function: Callable[[Any], Any],
    items: Sequence[Any],
    batch_size: int,
    collate: Callable[[Any], Any],
) -> Generator[Any]:
    """Yields `collate` of each batch of results, in order, and prefetches at least two batches.

    `function` may run in another process, so it must have no side effects and must not need JAX.
    Closing the iterator ends its threads and processes.
    """
    core_count, batch_count = count_cores(), math.ceil(len(items) / batch_size)
    tasks_per_batch = math.ceil(batch_size / _TASK_SIZE)
    prefetch_count = 1 + math.ceil(2 * core_count / tasks_per_batch)
    pool, collator = _Pool(function, core_count), ThreadPoolExecutor(2)

    def collate_results(tasks: list[Future[list[Any]]]) -> Any:
        return collate(itertools.chain.from_iterable(task.result() for task in tasks))

    def submit_batch(start: int) -> Future[Any]:
        batch = items[start : start + batch_size]
        tasks = [pool.submit(task) for task in itertools.batched(batch, _TASK_SIZE)]
        return collator.submit(collate_results, tasks)

    futures, wait_seconds = map(submit_batch, range(0, len(items), batch_size)), 0.0
    try:
        pending = collections.deque(itertools.islice(futures, prefetch_count))
        for index in range(batch_count):
            # The remaining batches must be enough to repay the workers' start.
            if wait_seconds >= WORKER_START_SECONDS and core_count > 1 and 3 * index < batch_count:
                pool.start_workers()
            start_time = monotonic()
            batch = pending.popleft().result()
            wait_seconds += monotonic() - start_time
            pending.extend(itertools.islice(futures, 1))
            yield batch
    finally:
        pool.close()
        collator.shutdown(wait=False, cancel_futures=True)


class _Pool:
    """Threads, each of which passes its task to an idle worker process if there is one."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self._function, self._size, self._threads = function, size, ThreadPoolExecutor(size)
        self._workers: list[_Worker] = []
        self._idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._has_started = self._is_closed = False

    def submit(self, items: Sequence[Any]) -> Future[list[Any]]:
        return self._threads.submit(self._run_task, items)

    def start_workers(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        try:
            pickled_function = cloudpickle.dumps(self._function)
            for _ in range(self._size):
                self._workers.append(_Worker(pickled_function))
                self._idle_workers.put(self._workers[-1])
        except (OSError, TypeError, pickle.PicklingError) as error:
            console.log_warning(
                f"Cannot start a decoding process ({error}). Threads decode instead."
            )

    def _run_task(self, items: Sequence[Any]) -> list[Any]:
        results = None
        try:
            worker = self._idle_workers.get_nowait()
            results = worker.run_task(items)
            self._idle_workers.put(worker)
        except queue.Empty:
            pass
        except (OSError, EOFError, pickle.UnpicklingError):
            if self._is_closed:
                raise
            console.log_warning("A decoding process has exited. A thread decodes instead.")
        # A task that raised in a worker raises here too, with its traceback.
        return list(map(self._function, items)) if results is None else results

    def close(self) -> None:
        self._is_closed = True
        # It joins no thread, as the garbage collector may call this from one of them.
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.wait()
            worker.connection.close()


class _Worker:
    """A process that exits when its connection closes, so even after SIGKILL to its parent."""

    def __init__(self, pickled_function: bytes) -> None:
        self._unsent_function = pickled_function
        self.connection, worker_connection = socket.socketpair()
        # The worker inherits the mask. Terminals and SLURM signal every process of a job, and the
        # parent needs batches until it has saved.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            variables = {"OPENBLAS_NUM_THREADS": "1"}
            self.process = start_module(__name__, variables, stdin=worker_connection)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            worker_connection.close()

    def run_task(self, items: Sequence[Any]) -> list[Any] | None:
        """Returns None if the function raised an exception."""
        self.connection.sendall(self._unsent_function)
        self.connection.sendall(pickle.dumps(items))
        self._unsent_function = b""
        with self.connection.makefile("rb") as reader:
            return pickle.load(reader)


def _serve_tasks(connection: socket.socket) -> None:
    with connection.makefile("rb") as reader, connection.makefile("wb") as writer:
        function = pickle.load(reader)
        while True:
            items = pickle.load(reader)
            try:
                results = list(map(function, items))
            except Exception:
                results = None
            pickle.dump(results, writer, protocol=5)  # This protocol does not copy arrays.
            writer.flush()


if __name__ == "__main__":
    # Grain imports JAX if it can, which would triple a worker's start time and memory.
    sys.modules["jax"] = None  # type: ignore[assignment]
    with contextlib.suppress(ConnectionError, EOFError, pickle.UnpicklingError):
        _serve_tasks(socket.socket(fileno=0))
