"""Runs the programs in a mode. One that fails costs only its own figures."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .programs import BENCHES, Programs, Unavailable, note

ROOT = BENCHES.parent
MODES = ("cpu", "time-sliced", "mps")
WRONG = re.compile(r'^.*(?:WRONG|TIMED OUT|failed|"ok": false).*$', re.MULTILINE)


def json_lines(text: str) -> list[Any]:
    """Libraries print lines of their own among them."""
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"') and line.endswith("}")]


def bundled(name: str) -> str | None:
    """A GPU bundle has its executables beside `benches`."""
    return shutil.which(name, path=ROOT)


@dataclass
class Runner:
    programs: Programs
    warpring: str
    timeout: float
    log: Path | None = None
    failures: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def mode(self, mode: str) -> Iterator[None]:
        """For `cpu`, the same two cores for every program. For `mps`, a daemon of our own."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.variables.clear)
            if mode == "cpu":
                cores = os.sched_getaffinity(0)
                os.sched_setaffinity(0, sorted(cores)[:2])
                stack.callback(os.sched_setaffinity, 0, cores)
            if mode == "mps":
                # The daemon stops when `cat` has no more input, and so even if this process is killed.
                command = [f"{BENCHES}/with-mps", "sh", "-c", "printenv CUDA_MPS_PIPE_DIRECTORY && exec cat"]
                pipe = subprocess.PIPE
                daemon = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
                if not (home := daemon.stdout and daemon.stdout.readline().strip()):
                    raise Unavailable("the MPS daemon did not start")
                stack.callback(daemon.communicate)
                self.variables.update(CUDA_MPS_PIPE_DIRECTORY=home, CUDA_MPS_LOG_DIRECTORY=home)
            yield

    def output(self, command: list[str], **variables: str) -> str:
        """What the command printed, even if it then failed."""
        started, line = time.monotonic(), " ".join(command)
        problem, output, errors = self._run(command, {**os.environ, **self.variables, **variables})
        if problem:
            self.fail(f"`{line}` {problem}", f"{output[-2000:]}{errors[-4000:]}")
        took = f"{time.monotonic() - started:.1f} s{' under MPS' if self.variables else ''}"
        return self.checked(f"`{line}` ({took})", output, errors)

    def checked(self, source: str, output: str, errors: str = "") -> str:
        """Logs the output, and takes out the lines that report a wrong result."""
        if self.log:
            with self.log.open("a") as log:
                print(f"== {source}\n{output}{errors}", file=log)
        if wrong := WRONG.findall(output):
            self.fail(f"a result is wrong in {source}", "\n".join(wrong))
        return WRONG.sub("", output)

    def fail(self, failure: str, details: str = "") -> None:
        self.failures.append(failure)
        note(f"compare: {failure}\n{details}".rstrip())

    def bench(self, *flags: str, command: str = "", **variables: str) -> list[Any]:
        """The rows of `warpring bench`."""
        rows: list[Any] = json.loads(
            self.output([command or self.warpring, "bench", "--json", *flags], **variables) or "[]"
        )
        return rows

    def reference(self, line: str, launcher: Sequence[str] = (), /, **variables: str) -> str:
        """The output of a floor or peer, or nothing if it was left out."""
        name, *arguments = line.split()
        if not self.programs.has(name):
            return ""
        command = [*launcher, str(self.programs.folder / name), *arguments]
        return self.output(command, LD_LIBRARY_PATH=self.programs.library_path(name), **variables)

    def script(self, path: str, *arguments: str, **variables: str) -> str:
        """The output of one of the repository's Python programs. A GPU bundle has the package in `packages`."""
        packages = ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "packages")]))
        return self.output([sys.executable, str(ROOT / path), *arguments], PYTHONPATH=packages, **variables)

    def _run(self, command: list[str], environment: dict[str, str]) -> tuple[str, str, str]:
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=nothing, stdout=pipe, stderr=pipe, errors="replace", process_group=0
            )
        except OSError as error:
            return f"did not start ({error.strerror})", "", ""
        try:
            output, errors = process.communicate(timeout=self.timeout)
            return f"failed with status {process.returncode}" if process.returncode else "", output, errors
        except BaseException as error:
            # NCCL and NVSHMEM wait with no deadline. Under MPS a kill can harm only the clients of our own daemon.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            output, errors = process.communicate()
            return f"was killed after {self.timeout:g} s", output, errors
