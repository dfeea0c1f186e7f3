"""All-reduce of sparse tensors: every rank gathers all the entries, and adds them up in the same order."""

import zlib

import torch

from .. import Mismatch
from .._group import Op
from ._collectives import Call, Engine
from ._errors import unsupported
from ._layout import Layout


def sparse_all_reduce(tensor: torch.Tensor, op: Op, scale: float | None, layout: Layout) -> Call:
    if op not in ("sum", "avg"):
        raise unsupported(f"the {op}", "of sparse tensors")
    if (op == "avg" or scale is not None) and not (tensor.is_floating_point() or tensor.is_complex()):
        raise unsupported("an average or a scaled sum", f"of sparse tensors of {tensor.dtype}")
    call = f"all_reduce ({op}) of a sparse {list(tensor.shape)} of {tensor.dtype}, sparse in {tensor.sparse_dim()}"
    # Scaling first keeps a sum of 16-bit floats in range.
    factor = 1 / layout.size if op == "avg" else scale

    def run(group: Engine, limit: float) -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            own = tensor.detach().coalesce()
            counts = _count_entries(group, own, call, layout, limit)
            parts = own.indices().t().contiguous(), own.values() if factor is None else own.values() * factor
            indices, values = wholes = [part.new_empty(sum(counts), *part.shape[1:]) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                group._exchange("all_gather", 0, torch.split(whole, counts), [part] * layout.size, limit)
            # The indices of a failed call must never be used.
            group.synchronize(limit)
            # `sparse_coo_tensor` warns in some releases, whatever it is told about its checks.
            total = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
                *(own.sparse_dim(), own.dense_dim(), own.shape, indices.t().contiguous(), values),
                dtype=own.dtype,
                layout=own.layout,
                device=own.device,
            )
            tensor.copy_(total.coalesce())

    return run


def _count_entries(group: Engine, own: torch.Tensor, call: str, layout: Layout, limit: float) -> list[int]:
    code = zlib.crc32(call.encode())
    mine = own.indices().new_tensor([own._nnz(), code])
    group.all_gather(table := mine.new_empty(layout.size, 2), mine, timeout=limit)
    group.synchronize(limit)
    counts, codes = zip(*table.tolist(), strict=True)
    for rank, other in enumerate(codes):
        if other != code:
            this = layout.describe(layout.rank)
            raise Mismatch(f"{this} called {call}, and {layout.describe(rank)} gave another shape, dtype or op")
    return list(counts)
