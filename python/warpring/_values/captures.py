"""Tells the native module when PyTorch captures a graph. Giving GPU memory back in that time would spoil it."""

import functools
import os
from typing import Any

import torch

from .._native import note_capture

# The graphs that are being captured. None stands for one whose capture began before this module was imported.
_under_way: set[int | None] = set()


def _note(graph: int | None, begins: bool) -> None:
    if begins != (graph in _under_way):
        _under_way.symmetric_difference_update([graph])
        note_capture(begins)


def _watch(begin: Any, end: Any) -> tuple[Any, Any]:
    @functools.wraps(begin)
    def capture_begin(self: Any, *arguments: Any, **options: Any) -> None:
        began_before = id(self) in _under_way
        _note(id(self), True)
        try:
            begin(self, *arguments, **options)
        except BaseException:
            _note(id(self), began_before)
            raise

    @functools.wraps(end)
    def capture_end(self: Any, *arguments: Any, **options: Any) -> None:
        try:
            end(self, *arguments, **options)
        finally:
            _note(id(self) if id(self) in _under_way else None, False)

    return capture_begin, capture_end


_graph: Any = torch.cuda.CUDAGraph
_graph.capture_begin, _graph.capture_end = _watch(_graph.capture_begin, _graph.capture_end)
note_capture()
os.register_at_fork(after_in_child=note_capture)
_note(None, torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]
