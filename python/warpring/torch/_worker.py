"""Background threads: running jobs in order, their streams, and their end."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import torch

_streams = threading.local()


class Worker:
    """The thread starts with the first job. A job reports its own failure, and never raises."""

    def __init__(self, name: str) -> None:
        self.unfinished = 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name=f"warpring {name}", daemon=True)
        self._is_stopped = False

    def submit(self, job: Callable[[], None]) -> None:
        with self._progress:
            if not self._is_stopped:
                if self._thread.ident is None:
                    self._thread.start()
                self.unfinished += 1
                self._jobs.put(job)
                return
        # What the job uses is closed by now, so it fails at once.
        job()

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def drain(self, timeout: float) -> bool:
        """Whether every job finished in time."""
        with self._progress:
            return self._progress.wait_for(lambda: not self.unfinished, 0 if self.is_this_thread() else timeout)

    def stop(self) -> None:
        with self._progress:
            self._is_stopped = True
            self._jobs.put(None)
        join(self._thread)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            # An idle thread must not keep the last job's tensors alive.
            del job
            with self._progress:
                self.unfinished -= 1
                self._progress.notify_all()


def join(thread: threading.Thread) -> None:
    """A thread that returns from native code while Python exits can crash the process, so each is waited for.

    Closing ends warpring's waits. The limit is for those that it cannot end, in Gloo or in the driver.
    """
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(5.0)


def use_own_stream(device: torch.device) -> None:
    """Moves this background thread to `device`, and off the default stream, where it would queue behind the user."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if str(device) not in vars(_streams):
            vars(_streams)[str(device)] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        torch.cuda.set_stream(vars(_streams)[str(device)])


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None, device: torch.device) -> Iterator[None]:
    """`torch.cuda.stream` alone opens a context on the thread's own device, which for a new thread is GPU 0."""
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield


def finish_own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
