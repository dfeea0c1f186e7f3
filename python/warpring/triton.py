"""A ring's steps inside a Triton kernel. docs/python-kernels.md is the manual.

Each is the CUDA header's own code, as inline PTX. A whole program calls it with scalars, and `ok` is false once the end
has failed. Then touch no slot; the end's `check` has the cause.
"""

import pathlib
import re
import struct
from typing import Any, Self

import triton
import triton.language as tl

from ._kernel_ends import KernelConsumer, KernelProducer

__all__ = [
    "advance_cursor",
    "config_of",
    "load_cursor",
    "publish_slot",
    "recv_word",
    "release_slot",
    "send_word",
    "wait_for_credit",
    "wait_for_slot",
]

# Triton compiles anew for an integer of another width or divisibility. With this added, all words look alike.
_BIAS = 2**62 + 1
_RESULTS, _OPERANDS = 4, 13
_PTX = pathlib.Path(__file__).with_name("_triton.ptx").read_text()


class _Config(tuple[int, ...]):
    keeps: object

    @classmethod
    def of(cls, memory: Any) -> Self:
        config = cls(word + _BIAS for word in struct.unpack("10Q", memory))
        config.keeps = memory
        return config


def config_of(end: KernelProducer | KernelConsumer) -> tuple[int, ...]:
    """The kernel argument for `end`, which the other functions here take as `ring`."""
    if not isinstance(end, (KernelProducer, KernelConsumer)):
        raise TypeError(f"expected the result of `for_kernels()`, not {end!r}")
    return _Config.of(end._config_bytes())


def _inline(step: str) -> Any:
    """A step of cuda/kernels/triton.cu, as the text of an inline assembly block."""
    body = _PTX.partition(f".entry step_{step}(")[2].partition("\n{\n")[2].partition("\n}\n")[0]
    # A label's `$` would read as an operand, and the block's registers must not hide those of the kernel round it.
    body = re.sub(r"%(p|rs|rd|r)(?=[0-9<])", r"%ring_\1", body.replace("$", "ring_"))
    body = re.sub(r"0; // operand (\d+)", lambda found: f"${_RESULTS + int(found[1])};", body)
    body = re.sub(r"// result (\d+) (\S+)", r"mov.b64 $\1, \2;", body)
    return tl.constexpr("{\n" + body.replace("\tret;", "\tbra ring_done;") + "\nring_done:\n}")


_CONSTRAINTS = tl.constexpr(",".join(["=l"] * _RESULTS + ["l"] * _OPERANDS + ["~{memory}"]))
_LOAD_CURSOR, _ADVANCE_CURSOR = _inline("load_cursor"), _inline("advance_cursor")
_WAIT_FOR_CREDIT, _PUBLISH_SLOT = _inline("wait_for_credit"), _inline("publish_slot")
_WAIT_FOR_SLOT, _RELEASE_SLOT = _inline("wait_for_slot"), _inline("release_slot")
_SEND_WORD, _RECV_WORD = _inline("send_word"), _inline("recv_word")


@triton.jit
def _scalar(value: tl.tensor) -> Any:
    value = tl.cast(value, tl.int64)
    tl.static_assert(len(value.shape) == 0, "a position, a length, a tag or a word must be a scalar, not a block")
    return value


@triton.jit
def _run(step: tl.constexpr, ring: tl.tuple, position: tl.tensor, first: tl.tensor, second: tl.tensor) -> Any:
    tl.static_assert(len(ring) == 10, "`ring` must come from `warpring.triton.config_of`")
    return tl.inline_asm_elementwise(
        step,
        _CONSTRAINTS,
        [ring[0], ring[1], ring[2], ring[3], ring[4], ring[5], ring[6], ring[7], ring[8], ring[9],
         _scalar(position), _scalar(first), _scalar(second)],
        (tl.int64, tl.int64, tl.int64, tl.int64),
        is_pure=False,
        pack=1,
    )  # fmt: skip


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> Any:
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 256)


@triton.jit
def load_cursor(ring: tl.tuple) -> Any:
    """The end's next position."""
    return _run(_LOAD_CURSOR, ring, 0, 0, 0)[0]


@triton.jit
def advance_cursor(ring: tl.tuple, count: tl.tensor) -> None:
    """Moves the cursor past the `count` positions of this launch. Every program calls it once, after `load_cursor`."""
    _run(_ADVANCE_CURSOR, ring, count, 0, 0)


@triton.jit
def wait_for_credit(ring: tl.tuple, position: tl.tensor, dtype: tl.constexpr) -> Any:
    """Waits until the slot for `position` may be written. Gives `ok`, and the slot as a pointer to `dtype`."""
    found = _run(_WAIT_FOR_CREDIT, ring, position, 0, 0)
    return found[0] != 0, _pointer(found[1], dtype)


@triton.jit
def publish_slot(ring: tl.tuple, position: tl.tensor, nbytes: tl.tensor, tag: tl.tensor = None) -> None:
    """Sends the first `nbytes` of the slot as one message, after this program's stores."""
    if tag is None:
        _run(_PUBLISH_SLOT, ring, position, _scalar(nbytes) & (2**63 - 1), 0)
    else:
        _run(_PUBLISH_SLOT, ring, position, _scalar(nbytes) | -(2**63), tag)


@triton.jit
def wait_for_slot(ring: tl.tuple, position: tl.tensor, dtype: tl.constexpr) -> Any:
    """Waits until `position` is published. Gives `ok`, the slot as a pointer to `dtype`, the bytes in it, and the
    message's tag or 0."""
    found = _run(_WAIT_FOR_SLOT, ring, position, 0, 0)
    return found[0] != 0, _pointer(found[1], dtype), found[2], found[3]


@triton.jit
def release_slot(ring: tl.tuple, position: tl.tensor) -> Any:
    """Gives the slot back, after this program's loads. Unless it gives `ok`, what they read cannot be trusted."""
    return _run(_RELEASE_SLOT, ring, position, 0, 0)[0] != 0


@triton.jit
def send_word(ring: tl.tuple, position: tl.tensor, word: tl.tensor) -> Any:
    """Waits for credit, and sends an integer as a message of 8 bytes. It orders no other store. Gives `ok`."""
    tl.static_assert(not (word + tl.cast(0, tl.int64)).dtype.is_floating(), "a word is an integer; bitcast a float")
    return _run(_SEND_WORD, ring, position, word, 0)[0] != 0


@triton.jit
def recv_word(ring: tl.tuple, position: tl.tensor) -> Any:
    """Waits for a message of 8 bytes, and releases its slot. Gives `ok`, and the bytes as an int64."""
    found = _run(_RECV_WORD, ring, position, 0, 0)
    return found[0] != 0, found[1]
