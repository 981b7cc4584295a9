"""Processes that compile in the background, into Triton's cache on disk.

Threads would not do: a compile holds Python's lock for much of its time, and the program would
stall all the same. `multiprocessing` would import the user's main script again, or fork a process
that uses CUDA. So one new interpreter imports this package, and forks the workers.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from multiprocessing.connection import Connection

from triton import knobs

from tritongemm.runtime.triton_internals import hash_sources

Job = Callable[[], object]

_MOST_WORKERS = 32
_IDLE_SECONDS = 30
_NICENESS = 10


def _run(folder: str, job: Job) -> None:
    knobs.cache.dir = folder
    job()


def serve(descriptor: int) -> None:
    """Runs jobs until the program has ended, or has had none for a while."""
    connection, lock, futures = Connection(descriptor), threading.Lock(), list[Future[None]]()

    def report(number: int, _: object) -> None:
        with lock, contextlib.suppress(OSError):
            connection.send(number)

    try:
        os.nice(_NICENESS)
        hash_sources()  # once, for all workers
        count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), connection.close)
        while (has_job := connection.poll(_IDLE_SECONDS)) or wait(futures, 0).not_done:
            if has_job:
                number, folder, job = connection.recv()
                futures.append(pool.submit(_run, folder, job))
                futures[-1].add_done_callback(functools.partial(report, number))
    except (EOFError, OSError):
        wait(futures, _IDLE_SECONDS)  # or a short program would never get its best kernels
    finally:
        # This process leads a group of its own, which has only the workers and their ptxas.
        os.killpg(os.getpid(), signal.SIGKILL)


class _Server:
    """This side of the connection to `serve`."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._numbers, self._futures = itertools.count(), dict[int, Future[None]]()
        self._outbox = queue.SimpleQueue[tuple[int, str, Job] | None]()
        self.has_ended = False
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        environment["TRITON_INTERPRET"] = "0"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                env=os.environ | environment, pass_fds=[theirs.fileno()], start_new_session=True,
            )  # fmt: skip
        # The server reads nothing while it imports torch, so sending may block.
        for target in (self._send, self._receive):
            threading.Thread(target=target, daemon=True).start()

    def submit(self, job: Job) -> Future[None]:
        future = self._futures[number := next(self._numbers)] = Future()
        self._outbox.put((number, knobs.cache.dir, job))
        return future

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._connection.send(message)

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._futures.pop(self._connection.recv()).set_result(None)
        with _lock:
            self.has_ended = True
        self._outbox.put(None)
        for future in self._futures.values():
            future.set_result(None)
        self._process.wait()


_lock = threading.Lock()
_servers: dict[int, _Server] = {}  # by our process id, since a forked child needs its own


def cancel() -> None:
    """Ends every job now."""
    with _lock:
        if (server := _servers.pop(os.getpid(), None)) and not server.has_ended:
            server.kill()


def submit(job: Job) -> Future[None]:
    """The future ends when the job has, even if it failed.

    Whatever a job did not compile is compiled when it is needed, and fails there in plain sight.
    """
    with _lock:
        server = _servers.get(os.getpid())
        if server is None or server.has_ended:
            try:
                server = _servers[os.getpid()] = _Server()
            except OSError:
                (failed := Future[None]()).set_result(None)
                return failed
        return server.submit(job)
