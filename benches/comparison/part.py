"""A set of tables that can be asked for alone."""

from collections.abc import Callable
from dataclasses import dataclass

from .runner import Runner


@dataclass(frozen=True)
class Choice:
    """What the user wants of one part."""

    cases: list[str]
    modes: list[str]
    ranks: list[int]
    repeats: int
    baseline: str


@dataclass(frozen=True)
class Part:
    cases: tuple[str, ...]
    modes: tuple[str, ...]
    # Measures and prints.
    run: Callable[[Runner, Choice], None]
    # The floors and peers to build for it.
    needs: Callable[[Choice], list[str]] = lambda _: []
    # One is enough where the programs take medians themselves.
    repeats: int = 1
