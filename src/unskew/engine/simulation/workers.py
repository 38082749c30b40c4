"""Forked worker processes. They inherit the data and the method, so only messages are copied."""

import ctypes
import io
import multiprocessing
import os
import pickle
import platform
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from unskew.errors import UnskewError, explaining_failures


class Workers:
    """Unlike the standard pools, these notice a dead worker, stop at once, and die with us."""

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        # The first optimiser imports half of PyTorch: once here, not in each worker of each run.
        torch.optim.SGD([torch.zeros(1)])
        context = multiprocessing.get_context("fork")
        self.processes: dict[Connection, BaseProcess] = {}
        for _ in range(count):
            ours, theirs = context.Pipe()
            self.processes[ours] = context.Process(target=_serve, args=(work, theirs), daemon=True)
            self.processes[ours].start()
            theirs.close()

    def map(self, tasks: Sequence[Any]) -> Iterator[Any]:
        """Results as they come."""
        waiting, idle = list(reversed(tasks)), list(self.processes)
        busy: list[Connection] = []
        while waiting or busy:
            try:
                while waiting and idle:
                    pipe = idle.pop()
                    pipe.send_bytes(_pickled(waiting.pop()))
                    busy.append(pipe)
                pipe = next(each for ready in wait(busy) for each in busy if each is ready)
                result = pipe.recv()
            except (EOFError, OSError):
                self.processes[pipe].join(5)
                raise UnskewError(
                    f"A worker process died (exit code {self.processes[pipe].exitcode}), perhaps "
                    "for lack of memory. The run can be resumed, with fewer --workers if so."
                ) from None
            if isinstance(result, Exception):
                raise result
            busy.remove(pipe)
            idle.append(pipe)
            yield result

    def close(self) -> None:
        for pipe, process in self.processes.items():
            process.kill()
            process.join()
            pipe.close()


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The first such call after a fork rebuilds a pool. Autograd's threads would race to make it.
    torch.set_num_threads(torch.get_num_threads())
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _keep_freed_memory()
    while True:
        task = pipe.recv_bytes()
        try:
            with explaining_failures():
                result = _pickled(work(pickle.loads(task)))
        except UnskewError as error:
            result = _pickled(error)
        except Exception:
            result = _pickled(RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))
        pipe.send_bytes(result)


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back after each step, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


class _TensorsAsArrays(pickle.Pickler):
    """Far quicker than PyTorch's own pickling. These bytes only cross our own pipes."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.detach().numpy(),)
        return NotImplemented


def _pickled(value: Any) -> memoryview:
    buffer = io.BytesIO()
    _TensorsAsArrays(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getbuffer()
