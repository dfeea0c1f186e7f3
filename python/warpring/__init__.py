"""Messages between processes through a ring in GPU or host memory. docs/python.md is the manual."""

from ._assembly import assemble, assemble_async
from ._channel import Channel, Event, Listener
from ._consumer import Consumer, Header
from ._context import get_context
from ._group import Group
from ._kernel_ends import KernelConsumer, KernelProducer, get_include
from ._native import Closed, Error, Mismatch, PeerDied, Shard, __version__
from ._pool import Loan, MemoryPool
from ._producer import Producer
from ._queue import Queue

__all__ = [
    "Channel",
    "Closed",
    "Consumer",
    "Error",
    "Event",
    "Group",
    "Header",
    "KernelConsumer",
    "KernelProducer",
    "Listener",
    "Loan",
    "MemoryPool",
    "Mismatch",
    "PeerDied",
    "Producer",
    "Queue",
    "Shard",
    "__version__",
    "assemble",
    "assemble_async",
    "get_context",
    "get_include",
]
