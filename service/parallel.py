"""Thread and process pools. One frame per thread is faster than several threads per frame."""

import ctypes
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import cycle, pairwise
from multiprocessing.connection import Connection

import cv2
import numpy as np

SPAWN_CONTEXT = multiprocessing.get_context(
    "spawn"
)  # a fork would copy locks that other threads hold
_M_TRIM_THRESHOLD = -1  # this and the next two are parameter numbers of glibc's mallopt
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MALLOC_THRESHOLD_BYTES = 32 << 20
_MAX_THREADS = 8  # more threads only contend for the GIL
_MAX_LANES = 4  # with more, acquiring and tracking the frames is the bottleneck
_QUEUED_ITEMS_PER_WORKER = 2
_SHARED_BYTES = 128 << 20
_MIN_SHARED_BYTES = 256 << 10
_PR_SET_PDEATHSIG = 1  # of Linux's prctl


def _count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def get_frame_thread_count() -> int:
    """Returns the number of frames to process concurrently."""
    return min(_count_cores(), _MAX_THREADS)


def get_lane_count() -> int:
    """Returns the number of consecutive frames to measure concurrently."""
    return min(_count_cores(), _MAX_LANES)


def can_fork_lanes() -> bool:
    return sys.platform == "linux" and _count_cores() > 1


def configure_frame_processing() -> None:
    """Makes OpenCV single-threaded, and makes malloc reuse frame-sized blocks, in this process."""
    cv2.setNumThreads(1)
    if sys.platform == "linux":
        # By default a freed frame goes back to the kernel, and the next one faults on every page.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
        mallopt(_M_ARENA_MAX, 1)  # `release_free_memory` cannot shrink a thread's own arena


def release_free_memory() -> None:
    """Returns the blocks that malloc keeps for reuse to the kernel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def submit_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Yields a future of `function(item)` for each of `items`, in order, from a pool of threads."""
    thread_count = get_frame_thread_count()
    configure_frame_processing()
    with ThreadPoolExecutor(thread_count) as pool:
        yield from _prefetch((pool.submit(function, item) for item in items), thread_count)


def _prefetch[Item](futures: Iterable[Item], worker_count: int) -> Iterator[Item]:
    """Submits only a few of the lazy `futures` ahead of the consumer, which bounds the memory use."""
    queue = deque[Item]()
    for future in futures:
        queue.append(future)
        if len(queue) > _QUEUED_ITEMS_PER_WORKER * worker_count:
            yield queue.popleft()
    yield from queue


class ForkedFunction[**P, Result]:
    """Runs `function` in a forked process, which keeps its state from call to call. Linux only.

    Arguments and results are pickled. Large arrays among the arguments go through shared memory,
    and are valid only during the call. One thread may call it at a time. The thread that creates it
    must outlive it, and no other thread may hold a lock that `function` needs at that time.
    """

    def __init__(self, function: Callable[P, Result]) -> None:
        self._memory = memoryview(mmap.mmap(-1, _SHARED_BYTES))  # only used pages are allocated
        self._connection, child_connection = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._connection.close()
                self._serve_calls(function, child_connection)
            finally:
                os._exit(1)
        child_connection.close()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result:
        offsets = [0]

        def share_buffer(buffer: pickle.PickleBuffer) -> bool:
            """Returns True for a buffer that stays in the pickle."""
            data = buffer.raw()
            if not _MIN_SHARED_BYTES <= len(data) <= _SHARED_BYTES - offsets[-1]:
                return True
            offsets.append(offsets[-1] + len(data))
            np.copyto(np.asarray(self._memory[offsets[-2] : offsets[-1]]), data)  # frees the GIL
            return False

        pickled = pickle.dumps((args, kwargs), 5, buffer_callback=share_buffer)
        try:
            self._connection.send((pickled, offsets))
            result: Result | Exception = self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError("a measuring process ended unexpectedly") from error
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._connection.close()

    def _serve_calls(self, function: Callable[..., Result], connection: Connection) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            pickled, offsets = connection.recv()
            buffers = [self._memory[start:end] for start, end in pairwise(offsets)]
            args, kwargs = pickle.loads(pickled, buffers=buffers)
            try:
                connection.send(function(*args, **kwargs))
            except Exception as error:
                error.add_note(traceback.format_exc())
                connection.send(error)


def submit_to_lanes[Item, Result](
    functions: Sequence[Callable[[Item], Result]],
    loaders: Iterable[Callable[[], Item]],
    use_fork: bool,
) -> Generator[Future[Result]]:
    """Yields a future of the result for each loader's item, in order.

    Each of `functions` has a lane: a thread that loads items, and with `use_fork` a
    `ForkedFunction`. The lanes take the items in round-robin order, so that functions with a state
    give reproducible results.
    """
    configure_frame_processing()
    with ExitStack() as stack:
        if use_fork and can_fork_lanes():
            functions = [stack.enter_context(closing(ForkedFunction(item))) for item in functions]
        lanes = [(stack.enter_context(ThreadPoolExecutor(1)), item) for item in functions]
        futures = (
            thread.submit(_apply_to_loaded, function, load_item)
            for load_item, (thread, function) in zip(loaders, cycle(lanes))
        )
        yield from _prefetch(futures, len(lanes))


def _apply_to_loaded[Item, Result](
    function: Callable[[Item], Result], load_item: Callable[[], Item]
) -> Result:
    return function(load_item())


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], chunk_size: int = 1
) -> Iterator[Result]:
    """Maps `function` over `items` in spawned processes, for work that holds the GIL."""
    pool = ProcessPoolExecutor(_count_cores(), SPAWN_CONTEXT, _init_spawned_worker)
    try:
        yield from pool.map(function, items, chunksize=chunk_size)
    finally:
        pool.shutdown(cancel_futures=True)


def _init_spawned_worker() -> None:
    init_child_process()
    configure_frame_processing()


def init_child_process(niceness: int = 0) -> None:
    """Adds `niceness` to this process, and makes it ignore SIGINT and exit when its parent does."""
    if hasattr(os, "nice"):
        os.nice(niceness)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
