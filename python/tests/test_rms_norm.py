"""The all-reduce that is fused with RMSNorm, through the backend and on a `Group`."""

import itertools
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from backend_ranks import meet, on_ranks, retire_ranks, same  # noqa: F401
from conftest import LONG
from torch.distributed import _functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx

import warpring
from warpring.torch import all_reduce_rms_norm

# Large enough to show in the output.
EPS = 0.25
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WIDTHS = (1, 7, 100, 4096, 8192, 20000)


class Case:
    """One call's arguments, which every rank can make for every other, and what it must give."""

    def __init__(self, shape, dtype, device, seed=0, group=None):
        generator = torch.Generator(device).manual_seed(seed)
        self.group, self.what = group, f"{shape} of {dtype}"
        # Rows differ in size, so that one which gets another's scale shows.
        sizes = 0.5 + 3 * torch.rand((*shape[:-1], 1), generator=generator, device=device)
        *inputs, self.before = (
            (torch.randn(shape, generator=generator, device=device) * sizes).to(dtype)
            for _ in range(dist.get_world_size(group) + 1)
        )
        self.weight = torch.randn(shape[-1], generator=generator, device=device).to(dtype)
        self.x = inputs[dist.get_rank(group)]
        wide = torch.promote_types(dtype, torch.float32)
        self.after = self.before + sum(x.to(wide) for x in inputs).to(dtype)

    def run(self, place=torch.clone, call=all_reduce_rms_norm):
        """`place` gives a copy of an argument."""
        x, residual, weight = map(place, (self.x, self.before, self.weight))
        output = call(x, residual, weight, EPS, self.group)
        assert x.equal(self.x) and weight.equal(self.weight), self.what
        self.check(output, residual)
        return output

    def check(self, output, residual):
        assert residual.equal(self.after), self.what
        assert output.is_contiguous() and (output.dtype, output.shape) == (residual.dtype, residual.shape), self.what
        rows = self.after.double()
        exact = rows / (rows.square().mean(-1, keepdim=True) + EPS).sqrt() * self.weight.double()
        # One rounding to the dtype, after a few in f32.
        error = torch.finfo(output.dtype).eps / 2 + 2e-6
        torch.testing.assert_close(output.double(), exact, rtol=error, atol=1e-7, msg=lambda text: self.what + text)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def strided(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)


@on_ranks(2, 3, 4)
def test_every_shape_and_dtype_is_right_and_has_the_same_bits_on_every_rank(device):
    for dtype, width, rows in itertools.product(DTYPES, WIDTHS, (0, 1, 8, 33, 600)):
        if device != "cpu" or rows * width < 200_000:
            output = Case((rows, width), dtype, device, seed=rows + width).run()
            dist.broadcast(of_rank_0 := output.clone(), 0)
            assert output.equal(of_rank_0), (dtype, rows, width)


@on_ranks(2, 3, 4)
def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(device):
    for dtype, width in itertools.product(DTYPES, WIDTHS):
        case = Case((600 if device != "cpu" or width <= 100 else 9, width), dtype, device)
        whole = case.run()
        assert case.run(unaligned).equal(whole), case.what
        for rows, place in itertools.product((1, 8, 33), (torch.clone, unaligned)):
            residual = place(case.before[-rows:])
            output = all_reduce_rms_norm(place(case.x[-rows:]), residual, place(case.weight), EPS)
            assert output.equal(whole[-rows:]) and residual.equal(case.after[-rows:]), (case.what, rows)


@on_ranks(2)
def test_it_takes_any_strides_and_dimensions(rank, device):
    for shape, place in itertools.product([(24,), (5, 24), (2, 3, 24), (2, 0, 24)], (strided, transposed)):
        Case(shape, torch.bfloat16, device).run(place if rank else torch.clone)


@on_ranks(2)
def test_it_takes_parameters_inference_tensors_and_pending_results():
    case = Case((3, 8), torch.float32, "cpu")
    with torch.no_grad():
        assert not case.run(lambda tensor: torch.nn.Parameter(tensor.clone())).requires_grad
    with torch.inference_mode():
        case.run()
    pending = functional.broadcast(case.before, 0, dist.group.WORLD)
    case.check(all_reduce_rms_norm(case.x, pending, case.weight, EPS), pending)


@on_ranks(2)
def test_autograd_sees_that_the_residual_changed():
    case = Case((3, 8), torch.float32, "cpu")
    loss = (torch.ones(8, requires_grad=True) * case.before).sum()
    all_reduce_rms_norm(case.x, case.before, case.weight, EPS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_it_keeps_its_place_behind_an_asynchronous_call(rank, device):
    case = Case((3, 8), torch.float32, device)
    case.run()
    time.sleep(0.1 * rank)
    work = dist.all_reduce(ones := torch.ones(5, device=device), async_op=True)
    case.run()
    work.wait()
    assert ones.tolist() == [2] * 5


@on_ranks(2, "ab")
def test_other_machines_backends_and_dtypes_get_the_same_from_separate_calls():
    for group, dtype in itertools.product((None, dist.new_group(backend="gloo")), (*DTYPES, torch.float64)):
        for rows, place in itertools.product((0, 5), (torch.clone, transposed)):
            Case((rows, 24), dtype, "cpu", group=group).run(place)


@on_ranks(3)
def test_a_sub_group_sums_only_its_own_ranks(rank):
    group = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            all_reduce_rms_norm(torch.ones(2), torch.ones(2), torch.ones(2), EPS, group)
    else:
        Case((3, 8), torch.float16, "cpu", group=group).run()


@on_ranks(2, "ab")
def test_a_bad_argument_is_named_and_harms_nothing(rank):
    x, residual, weight = torch.ones(2, 4), torch.ones(2, 4), torch.ones(4)
    refused = [
        ((x, residual[:1], weight, EPS), ValueError, r"one shape.*\[2, 4\], \[1, 4\] and \[4\]"),
        ((x, residual, weight[:2], EPS), ValueError, "one row"),
        ((x, residual, weight[None], EPS), ValueError, "one row"),
        ((x[0, 0], residual[0, 0], weight[0], EPS), ValueError, "one row"),
        ((x[:, :0], residual[:, :0], weight[:0], EPS), ValueError, "weight is empty"),
        ((x, residual, weight.half(), EPS), TypeError, "one dtype"),
        ((x.int(), residual.int(), weight.int(), EPS), TypeError, "one dtype"),
        ((x, residual, weight.to("meta"), EPS), ValueError, "one device"),
        ((residual, residual, weight, EPS), ValueError, "overlap"),
        ((x, residual, residual[0], EPS), ValueError, "overlap"),
        ((x, residual, weight, -1.0), ValueError, "eps must be"),
        ((x, residual, weight, float("nan")), ValueError, "eps must be"),
        ((x, residual, torch.nn.Parameter(weight), EPS), RuntimeError, "no backward"),
    ]
    for arguments, error, text in refused if rank == 0 else []:
        with pytest.raises(error, match=text):
            all_reduce_rms_norm(*arguments)
    assert residual.eq(1).all()
    Case((3, 8), torch.float32, "cpu").run()


@on_ranks(2)
def test_ranks_that_make_different_calls_are_told(rank, device):
    def fused(group, rows, width, dtype=torch.float16):
        x, residual, weight = (torch.ones(count, width, dtype=dtype, device=device) for count in (rows, rows, 1))
        all_reduce_rms_norm(x, residual, weight[0], EPS, group)

    def plain(group):
        dist.all_reduce(torch.ones(128, dtype=torch.float16, device=device), group=group)

    for odd, name in [
        (lambda group: fused(group, 1, 128), "all_reduce_rms_norm of 1 row of 128 f16"),
        (lambda group: fused(group, 0, 64), "all_reduce_rms_norm of 0 rows of 64 f16"),
        (lambda group: fused(group, 40_000, 64), "all_reduce_rms_norm of 40000 rows of 64 f16"),
        (lambda group: fused(group, 2, 64, torch.bfloat16), "all_reduce_rms_norm of 2 rows of 64 bf16"),
        (plain, r"all_reduce \(sum\) of 128 f16"),
    ]:
        group = dist.new_group()
        with pytest.raises(warpring.Mismatch, match=name):
            odd(group) if rank else fused(group, 2, 64)
            dist.barrier(group)
        meet(name)
        dist.destroy_process_group(group)


@on_ranks(2)
def test_the_profiler_shows_it():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Case((3, 8), torch.float32, "cpu").run()
    names = {event.name for event in profile.events()}
    assert {"warpring:all_reduce_rms_norm", "all_reduce_rms_norm of 24 float32 in group 0 (default_pg)"} <= names


@on_ranks(1)
def test_the_operator_keeps_its_schema_and_tracers_see_it():
    case, operator = Case((3, 8), torch.float32, "cpu"), torch.ops.warpring.all_reduce_rms_norm.default
    torch.library.opcheck(operator, (transposed(case.x), case.before.clone(), case.weight, EPS, ""))
    traced = make_fx(lambda *tensors: all_reduce_rms_norm(*tensors, EPS))(case.x, case.before.clone(), case.weight)
    assert operator in [node.target for node in traced.graph.nodes]


@on_ranks(2)
def test_the_operator_takes_a_residual_that_a_compiler_has_merged_with_x():
    case = Case((3, 8), torch.float32, "cpu")
    merged, apart = case.x.clone(), case.x.clone()
    found = torch.ops.warpring.all_reduce_rms_norm(merged, merged, case.weight, EPS, "")
    same((found, merged), (all_reduce_rms_norm(case.x, apart, case.weight, EPS), apart))


@on_ranks(2)
def test_it_compiles_into_one_graph_for_any_group(device):
    def two_calls(x, residual, weight, eps, group):
        # The first call's residual lives only inside the graph, and only what the call adds to it is used.
        inner = residual.clone()
        all_reduce_rms_norm(x, inner, weight, eps, group)
        return all_reduce_rms_norm(inner, residual, weight, eps, group)

    torch.compiler.reset()
    compiled = torch.compile(two_calls, fullgraph=True, backend="aot_eager")
    for group, rows in (None, 3), (None, 5), (dist.new_group(), 5):
        case = Case((rows, 64), torch.bfloat16, device)
        found, expected = case.before.clone(), case.before.clone()
        same(compiled(case.x, found, case.weight, EPS, group), two_calls(case.x, expected, case.weight, EPS, group))
        same(found, expected)


@on_ranks(2)
def test_inductor_updates_the_residual_in_place():
    # This graph needs no generated kernel, so it can skip the slow search for the CPU's vector instructions.
    compiled = torch.compile(all_reduce_rms_norm, fullgraph=True, options={"cpp.vec_isa_ok": False})
    Case((3, 64), torch.bfloat16, "cpu").run(call=compiled)


@pytest.mark.gpu
@on_ranks(2, 3, 4)
def test_a_graph_replays_it_on_new_values_among_other_calls():
    shapes = [(1, 4096), (8, 8192), (0, 64), (600, 4096), (33, 100)]
    held = [Case(shape, torch.bfloat16, "cuda:0") for shape in shapes]
    for case in held:
        case.run()
    graph, count = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda:0")
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [all_reduce_rms_norm(case.x, case.before, case.weight, EPS) for case in held]
        dist.all_reduce(count)
    for seed in range(1, 4):
        cases = [Case(shape, torch.bfloat16, "cuda:0", seed) for shape in shapes]
        for old, new in zip(held, cases, strict=True):
            for name in "x", "before", "weight":
                getattr(old, name).copy_(getattr(new, name))
        graph.replay()
        for old, new, output in zip(held, cases, outputs, strict=True):
            new.check(output, old.before)
            assert new.run().equal(output), new.what
    assert count.item() == dist.get_world_size() ** 3


def test_a_group_takes_numpy_arrays_and_refuses_what_it_cannot_fuse():
    x, weight = numpy.float32([[3, 0], [0, 10]]), numpy.float32([5, 10])
    residual = numpy.float32([[4, -2], [1, 4]]).T
    with warpring.Group.join("g", 0, 1, LONG) as group:
        output = group.all_reduce_rms_norm(x, residual, weight, 0)
        assert type(output) is numpy.ndarray and residual.tolist() == [[7, 1], [-2, 14]]
        numpy.testing.assert_allclose(output, [[7, 2], [-1, 14]], rtol=1e-6)
        rows = numpy.ones((3, 2), numpy.float32)
        for arguments, error, text in [
            ([each.astype(float) for each in (x, residual, weight)], ValueError, "bf16, f16 or f32, not f64"),
            ([rows[:2], rows[1:], weight], ValueError, "the input and the residual overlap"),
            ([x, numpy.broadcast_to(rows[0], (2, 2)), weight], ValueError, "read-only"),
            ([x, residual, [5, 10]], TypeError, "not a list"),
        ]:
            with pytest.raises(error, match=text):
                group.all_reduce_rms_norm(*arguments, EPS)
