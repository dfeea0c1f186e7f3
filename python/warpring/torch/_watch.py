"""Who has died or failed while a group is being made, before its own connections can tell.

Three things can say so:
- A rank's *badge*, a file that it keeps locked while it makes the group. It leaves a note there when it stops, so an
  unlocked badge with no note is a death. Only its own machine sees it.
- The default group, which knows which processes of this island have ended.
- A report in the store. It is addressed to a token, so one from an earlier attempt reaches nobody.
"""

import contextlib
import fcntl
import json
import os
import pathlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Self, TypeVar

from torch._C._distributed_c10d import Store

from .. import Mismatch, PeerDied, _native
from ._errors import FINAL, from_report, report_of

T = TypeVar("T")
# How long a rank that has only seen another go waits to hear why.
_PATIENCE = 1.0
_LONGEST_NAP = 0.025
_current = threading.local()


@dataclass(frozen=True)
class World:
    """The default group. `island` lists the global ranks of its `roster`."""

    roster: _native.Roster
    island: list[int]
    store: Store


class Watch:
    """Around the making of a group: it tells the others of this rank's failure, and raises the first cause."""

    def __init__(self, store: Store, rank: int, global_ranks: list[int], world: World | None) -> None:
        self.token = secrets.token_hex(8)
        self._store, self._rank, self._global_ranks, self._world = store, rank, global_ranks, world
        self._folder = _native.folder_of_names()
        self._tokens = {rank: self.token}
        # Open files, by rank. A badge is here only if it has been seen locked.
        self._badges: dict[int, int] = {}
        self._verdict: Exception | None = None
        self._is_store_up = True

    def __enter__(self) -> Self:
        # With no descriptor to spare, a later step fails and says so.
        with contextlib.suppress(OSError):
            self._badges[self._rank] = badge = os.open(self._path(self._rank), os.O_CREAT | os.O_WRONLY, 0o600)
            fcntl.flock(badge, fcntl.LOCK_EX)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        report = ""
        try:
            if error is not None:
                cause = self._first_cause(error)
                who = f"global rank {self._global_ranks[self._rank]}"
                own = PeerDied(f"{who} failed while the group was being made: {type(cause).__name__}: {cause}")
                report = report_of(cause if isinstance(cause, FINAL) else own)
                keys = [f"failure/{token}" for token in self._tokens.values()]
                with contextlib.suppress(RuntimeError):
                    self._store.multi_set(keys, [report] * len(keys))  # type: ignore[attr-defined]
                if cause is not error:
                    raise cause from None
        finally:
            self._verdict = None
            self._leave(report)

    def note(self, rank: int, token: str, is_near: bool) -> None:
        """The token may be an earlier attempt's."""
        if self._tokens.get(rank) == token:
            return
        self._tokens[rank] = token
        if rank in self._badges:
            os.close(self._badges.pop(rank))
        if is_near:
            with contextlib.suppress(OSError):
                self._badges[rank] = os.open(self._path(rank), os.O_RDONLY)
                if self._note_of(rank) is not None:
                    os.close(self._badges.pop(rank))
                    self._path(rank).unlink()

    def check(self) -> None:
        self._verdict = self._verdict or self._trouble()
        if self._verdict:
            raise self._verdict

    def poll(self, is_done: Callable[[], bool], timeout: float) -> bool:
        """False after the timeout."""
        started = time.monotonic()
        while not is_done():
            if (waited := time.monotonic() - started) > _LONGEST_NAP:
                self.check()
            if waited > timeout:
                return False
            time.sleep(min(waited / 8, _LONGEST_NAP))
        return True

    def _first_cause(self, error: BaseException) -> BaseException:
        if not isinstance(error, (RuntimeError, TimeoutError)) or isinstance(error, Mismatch):
            return error
        # A connection, Gloo or the store has only said that somebody is gone.
        with contextlib.suppress(*FINAL):
            self.check()
            self.poll(lambda: False, 0 if isinstance(error, TimeoutError) else _PATIENCE)
        return self._verdict or error

    def _trouble(self) -> Exception | None:
        """Ends are read before notes and reports, since a rank writes those before it goes."""
        exits = self._exits()
        notes = {rank: self._note_of(rank) for rank in self._badges if rank != self._rank}
        if report := self._read(self._store, f"failure/{self.token}"):
            return from_report(report)
        for report, tokens in (json.loads(note) for note in notes.values() if note):
            if report and self.token in tokens:
                return from_report(report)
        for rank, note in notes.items():
            if note == b"":
                death = PeerDied(f"global rank {self._global_ranks[rank]} died while a group was being made")
                self._publish_exit(self._global_ranks[rank], death)
                return death
        # A rank that has made the group may exit at once.
        return next((error for rank, error in exits.items() if not notes.get(rank)), None)

    def _exits(self) -> dict[int, Exception]:
        if (world := self._world) is None:
            return {}
        known = dict(map(json.loads, self._read(world.store, "exits").splitlines()))
        for place, global_rank in enumerate(world.island):
            if global_rank in self._global_ranks and global_rank not in known:
                try:
                    world.roster.check_process(place)
                except FINAL as error:
                    known[global_rank] = report_of(error)
                    if not self._has_left_note(self._global_ranks.index(global_rank)):
                        self._publish_exit(global_rank, error)
        return {rank: from_report(known[each]) for rank, each in enumerate(self._global_ranks) if each in known}

    def _publish_exit(self, global_rank: int, error: Exception) -> None:
        """For ranks on other machines that have not come yet, or are still making the group before."""
        if self._world:
            line = json.dumps([global_rank, report_of(error)]) + "\n"
            with contextlib.suppress(RuntimeError):
                self._world.store.append("exits", line)  # type: ignore[attr-defined]

    def _read(self, store: Store, key: str) -> str:
        """The store may have gone with the rank that failed, and PyTorch logs every call that finds it so."""
        try:
            return store.get(key).decode() if self._is_store_up and store.check([key]) else ""
        except RuntimeError:
            self._is_store_up = False
            return ""

    def _has_left_note(self, rank: int) -> bool:
        return rank in self._badges and bool(self._note_of(rank))

    def _note_of(self, rank: int) -> bytes | None:
        """None while the badge is locked."""
        badge = self._badges[rank]
        try:
            fcntl.flock(badge, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return os.pread(badge, os.fstat(badge).st_size, 0)

    def _leave(self, report: str) -> None:
        try:
            if (own := self._badges.get(self._rank)) is not None:
                self._path(self._rank).unlink(missing_ok=True)
                os.write(own, json.dumps([report, list(self._tokens.values()) if report else []]).encode())
                # Closing would not unlock it if a child had been forked meanwhile.
                fcntl.flock(own, fcntl.LOCK_UN)
        finally:
            while self._badges:
                os.close(self._badges.popitem()[1])
        if report:
            self._remove_unlocked_badges()

    def _remove_unlocked_badges(self) -> None:
        """A killed rank could not remove its own."""
        with contextlib.suppress(OSError):
            for path in self._folder.glob(".torch-*.badge"):
                with contextlib.suppress(OSError), path.open() as badge:
                    fcntl.flock(badge, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()

    def _path(self, rank: int) -> pathlib.Path:
        return self._folder / f".torch-{self._tokens[rank]}.badge"


def watched(check: Callable[[], None], work: Callable[[], T]) -> T:
    """Runs `work`. What `check` raises ends its native waits, and those for `aside`."""
    _current.check = check
    try:
        return _native.watching(check, work)
    finally:
        del _current.check


def check_watch() -> None:
    """Inside `watched`, runs its check."""
    getattr(_current, "check", lambda: None)()


def aside(work: Callable[[], T]) -> T:
    """For a wait that nothing can end. If the watch objects, its thread is left to run into its timeout."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="warpring connect", daemon=True).start()
    while not futures.wait([outcome], _LONGEST_NAP).done:
        check_watch()
    return outcome.result()
