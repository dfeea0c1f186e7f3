"""`TokenSwitch`. Each rank makes every rank's inputs from a seed, and so knows what it must get.

WARPRING_ROUTINGS says how many random routings to try, and WARPRING_KILLS how many ranks to kill."""

import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import on_ranks, retire_ranks  # noqa: F401

import warpring
from warpring.torch import TokenSwitch

LAYOUTS = ["flat", "expert_major"]
SUMMED = [torch.bfloat16, torch.float16, torch.float32]


def places_of(picks, rank, local, layout, alignment=1):
    """For each place, the index among all ranks' rows, or -1 for filling; and in the expert-major layout the pick."""
    is_here = picks // local == rank
    if layout == "flat":
        return is_here.any(1).nonzero()[:, 0], None
    parts = [(picks == rank * local + expert).nonzero() for expert in range(local)]
    filled = [torch.cat([part, part.new_full((-len(part) % alignment, 2), -1)]) for part in parts]
    return torch.cat(filled).unbind(1)


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def try_routing(seed, rank, size, device):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    local, k = rng.choice([1, 2, 3, 8, 40] * 8 + [1024]), rng.choice([1, 2, 3, 8, 11] * 4 + [32, 35])
    most = rng.choice([0, 1, 2, 5, 8, 33, 70] * 4 + [600])
    width = rng.choice([1, 7, 8, 64, 100, 1024] * 3 + [7168] * (most < 100))
    counts = [rng.choice([0, most, most, rng.randint(0, most)]) for _ in range(size)]
    # More picks would have sums that bf16 rounds.
    layout, dtype = rng.choice(LAYOUTS), rng.choice(SUMMED[k > 11 :])
    alignment = 1 if layout == "flat" else rng.choice([1, 8])
    skew = torch.rand(sum(counts), k, generator=generator) ** rng.choice([1, 1, 4, 50])
    picks = ((skew * local * size).long() + rng.randrange(local * size)) % (local * size)
    rows = torch.randint(-3, 4, (sum(counts), width), generator=generator).to(dtype)
    weights, scales = torch.rand(picks.shape, generator=generator), torch.rand(len(rows), 5, generator=generator)
    own = lambda whole: whole.split(counts)[rank].to(device)  # noqa: E731
    index, pick = places_of(picks, rank, local, layout, alignment)
    total, is_late, is_quantised = len(index), rng.randrange(40 * size) == rank, rng.random() < 0.2
    switch = TokenSwitch(None, local * size, most, total + rng.choice([0, 3]))
    given = own(picks).to(rng.choice([torch.int32, torch.int64]))
    found = torch.zeros(local, dtype=torch.int32, device=device) if rng.random() < 0.3 else None
    routing = switch.create_routing(given, found, layout=layout, alignment=alignment)
    time.sleep(0.01 * is_late)
    sent = rows.to(torch.float8_e4m3fn) if is_quantised else rows
    with torch.set_grad_enabled(clears := rng.random() < 0.5):
        placed, placed_weights, ids = switch.dispatch(
            routing, (own(sent), own(scales)) if is_quantised else own(sent), own(weights)
        )
    for got, whole in zip(placed, (sent, scales), strict=True) if is_quantised else [(placed, sent)]:
        assert bits(got[:total]).equal(bits(whole)[index] * (index >= 0)[:, None])
        assert not (clears and bits(got[total:]).any())
    if layout == "flat":
        is_here = picks[index] // local == rank
        assert ids[:total].cpu().equal(torch.where(is_here, picks[index] % local, -1)) and ids[total:].eq(-1).all()
        assert placed_weights[:total].cpu().equal(weights[index] * is_here)
    else:
        assert ids is None and placed_weights[:total].cpu().equal(weights[index, pick] * (index >= 0))
    by_expert = picks.flatten().bincount(minlength=local * size).view(size, local)[rank].int()
    assert not placed_weights[total:].any() and (routing.counts if found is None else found).cpu().equal(by_expert)
    if layout != "flat":
        assert routing.offsets.cpu().equal((by_expert + -by_expert % alignment).cumsum(0).int())
    # Each rank's experts multiply by a number of its own.
    results = torch.full((switch.max_recv_tokens_per_rank, width), torch.nan, dtype=dtype)
    results[:total] = torch.where((index >= 0)[:, None], rows[index] * (rank % 3 + 1), torch.nan)
    ranks = torch.nn.functional.one_hot(picks // local, size).sum(1)
    factors = ((ranks.sign() if layout == "flat" else ranks) * (torch.arange(size) % 3 + 1)).sum(1, keepdim=True)
    assert switch.combine(routing, results.to(device)).equal(own(rows * factors))


@on_ranks(1, 2, 3, 8, timeout=140)
def test_random_routings_are_exact(rank, size, device):
    for seed in range(int(os.environ.get("WARPRING_ROUTINGS", "100"))):
        try:
            try_routing(seed * 8 + size, rank, size, device)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def mixture(switch, layout, rows, picks, weights, experts):
    """`experts` are this rank's matrices."""
    routing = switch.create_routing(picks, layout=layout, alignment=1 if layout == "flat" else 4)
    placed, weights, ids = switch.dispatch(routing, rows, weights)
    if layout == "flat":
        shares = (weights[..., None] * (ids[..., None] == torch.arange(len(experts), device=ids.device))).sum(1)
    else:
        expert = (torch.arange(len(placed), device=rows.device)[:, None] >= routing.offsets).sum(1, keepdim=True)
        shares = weights[:, None] * (expert == torch.arange(len(experts), device=rows.device))
    return switch.combine(routing, torch.einsum("re,rh,eho->ro", shares, placed, experts))


@on_ranks(3, timeout=90)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("most, backend", [(9, None), (3000, None), (9, "aot_eager")])
def test_gradients_are_those_of_one_process(rank, size, device, layout, most, backend):
    torch.manual_seed(0)
    counts, switch = [most, 0, 4], TokenSwitch(None, 2 * size, most, 2 * most + 40)
    picks = torch.rand(sum(counts), 2 * size).topk(2).indices
    wholes = [torch.randn(shape, requires_grad=True) for shape in ((len(picks), 12), picks.shape, (2 * size, 12, 8))]
    expected = torch.einsum("rk,rh,rkho->ro", wholes[1], wholes[0], wholes[2][picks])
    expected.square().sum().backward()
    cuts = counts, counts, 2
    own = [whole.detach().split(cut)[rank].to(device).requires_grad_() for whole, cut in zip(wholes, cuts, strict=True)]
    torch._dynamo.reset()
    call = torch.compile(mixture, backend=backend, fullgraph=True) if backend else mixture
    # So that a row which nothing fills would spoil a sum.
    del [torch.full((switch.max_recv_tokens_per_rank, 12), torch.nan, device=device)][0]
    found = call(switch, layout, own[0], picks.split(counts)[rank].to(device), *own[1:])
    found.square().sum().backward()
    torch.testing.assert_close(found.cpu(), expected.split(counts)[rank], rtol=1e-4, atol=1e-4)
    for part, whole, cut in zip(own, wholes, cuts, strict=True):
        torch.testing.assert_close(part.grad.cpu(), whole.grad.split(cut)[rank], rtol=1e-3, atol=1e-2)


@on_ranks(2)
def test_the_weights_of_quantised_rows_have_a_gradient(rank, device):
    switch, weights = TokenSwitch(None, 2, 3, 6), torch.ones(3, 2, device=device, dtype=torch.bfloat16).requires_grad_()
    routing = switch.create_routing(torch.tensor([[0, 1]] * 3, device=device), layout="flat")
    tokens = torch.ones(3, 128, device=device).to(torch.float8_e4m3fn), torch.ones(3, 1, device=device)
    (switch.dispatch(routing, tokens, weights)[1] * (rank + 2)).sum().backward()
    assert weights.grad.tolist() == [[2, 3]] * 3


@on_ranks(2, timeout=60)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_routings_interleave_and_fill_given_buffers(rank, device, backend):
    switch, rows = TokenSwitch(None, 2, 2, 4), torch.tensor([[1.0, 2], [3, 4]], device=device).t() + 10 * rank
    picks = [torch.tensor(each, device=device) for each in ([[0], [1]], [[1], [1]])]
    outs = [(torch.zeros(4, 2, device=device), torch.zeros(4, 1, device=device), None) for _ in picks]

    def both(rows, back):
        routings = [switch.create_routing(each, layout="flat") for each in picks]
        for routing, out in zip(routings, outs, strict=True):
            switch.dispatch(routing, rows, rows[:, :1], out=out)
        return switch.combine(routings[1], outs[1][0] * 2), switch.combine(routings[0], outs[0][0], out=back)

    torch._dynamo.reset()
    back = torch.zeros(2, 2, device=device)
    doubled, _ = (torch.compile(both, backend=backend, fullgraph=True) if backend else both)(rows, back)
    assert doubled.equal(2 * rows) and back.equal(rows) and outs[0][1].flatten().tolist() == [1 + rank, 11 + rank, 0, 0]


@pytest.mark.gpu
@on_ranks(2, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [3, 700])
def test_a_graph_follows_new_picks(rank, size, layout, count):
    switch = TokenSwitch(None, 4 * size, count, 2 * size * count)
    rows, picks = torch.zeros(count, 2048, device="cuda").bfloat16(), torch.zeros(count, 2, device="cuda").long()

    def once():
        routing = switch.create_routing(picks, layout=layout)
        return switch.combine(routing, switch.dispatch(routing, rows, None)[0] * (rank + 1))

    once()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = once()
    for _ in range(5):
        rows.random_(4), picks.random_(4 * size), graph.replay()
        ranks = picks // 4 + 1
        factors = ranks.sum(1) - (ranks[:, 0] * (ranks[:, 0] == ranks[:, 1]) if layout == "flat" else 0)
        assert result.equal(rows * factors[:, None])


@on_ranks(2, timeout=60)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_picks_that_change_unnoticed_do_not_change_their_routing(rank, backend):
    switch = TokenSwitch(None, 2, 1, 2)

    def counts(picks):
        routing = switch.create_routing(picks, layout="flat")
        picks.fill_(1)
        switch.dispatch(routing, torch.ones(1, 4), None)
        return routing.counts

    torch._dynamo.reset()
    with torch.inference_mode(backend is None):
        call = torch.compile(counts, backend=backend, fullgraph=True) if backend else counts
        assert call(torch.tensor([[0]])).tolist() == [[2], [0]][rank]


def fails(kind, text, call):
    with pytest.raises(kind, match=text):
        # On a GPU the error comes from the wait for a result.
        call().cpu()
        pytest.fail("it gave a result")


@on_ranks(2)
@pytest.mark.parametrize("most", [2, 5000])
@pytest.mark.parametrize("fault", [-1, 4, 1 << 32, "room", "rows", "routing", "width"])
def test_a_fault_is_named_on_every_rank(rank, device, most, fault):
    switch, picks = TokenSwitch(None, 4, most, 4), torch.tensor([[0, 2], [1, 3]], device=device)
    if rank == 1 and isinstance(fault, int):
        picks[1, 0] = fault
    is_odd = lambda name: rank == 1 and fault == name  # noqa: E731
    rows = torch.ones(2, 512 + 8 * is_odd("width"), device=device)
    text = {"routing": "whose routing and sizes hash", "width": "dispatch of rows of 520 f32"}
    text |= dict.fromkeys(["room", "rows"], r"the experts of rank 1.* get 4 rows, and it has room for 3")

    def call():
        routings = [switch.create_routing(picks, layout="flat") for _ in range(2)]
        placed = [switch.dispatch(routing, rows, None, 4 - is_odd("room"))[0] for routing in routings]
        back = switch.combine(routings[is_odd("routing")], placed[0][: 4 - is_odd("rows")])
        dist.all_reduce(back)
        return back

    fails(warpring.Mismatch, text.get(fault, r"row 1 of rank 1.* picks an expert that is not from 0 to 3"), call)
    dist.group.WORLD.abort()


@on_ranks(2)
@pytest.mark.parametrize("most", [2, 5000])
def test_a_combine_with_too_little_room_gives_no_other_rank_a_sum(rank, device, most):
    switch = TokenSwitch(None, 2, most, 4)
    routing = switch.create_routing(torch.tensor([[0, 1]] * 2, device=device), layout="flat")
    placed = switch.dispatch(routing, torch.ones(2, 512, device=device), None)[0]
    fails(warpring.Mismatch, "room for 1", lambda: switch.combine(routing, placed[: 1 if rank else 4]))
    dist.group.WORLD.abort()


@pytest.mark.kills
@on_ranks(3, killed=1)
@pytest.mark.parametrize("count", [4, 900] * (int(os.environ.get("WARPRING_KILLS", "2")) // 2))
def test_a_killed_rank_is_named_and_spoils_no_value(rank, size, device, count):
    switch, rows = TokenSwitch(None, size, count, size * count), torch.ones(count, 1024, device=device)
    picks = torch.arange(size, device=device).repeat(count, 1)
    with pytest.raises(warpring.PeerDied) as raised:
        for step in range(1 << 30):
            routing = switch.create_routing(picks, layout="flat")
            assert switch.combine(routing, switch.dispatch(routing, rows, None)[0]).cpu().eq(size).all()
            if (rank, step) == (1, 0):
                (
                    signal.signal(signal.SIGALRM, signal.SIG_DFL),
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.05)),
                )
    assert raised.value.rank == 1
    dist.group.WORLD.abort()


@on_ranks(2)
def test_a_bad_argument_harms_nothing(rank):
    switch, picks, rows = TokenSwitch(None, 2, 2, 4), torch.tensor([[0], [1]]), torch.ones(2, 4)
    routing, new = switch.create_routing(picks, layout="flat"), switch.create_routing
    for call, kind, text in [
        (lambda: TokenSwitch(None, 3, 2, 4), ValueError, "3 experts cannot be dealt out evenly to 2 ranks"),
        (lambda: TokenSwitch(None, 4096, 2, 4), ValueError, "each would have 2048"),
        (lambda: TokenSwitch(None, 2, -1, 4), ValueError, "max_dispatch_tokens_per_rank"),
        (lambda: TokenSwitch(dist.new_group(backend="gloo"), 2, 2, 4), ValueError, "backend"),
        (lambda: new(picks, layout="major"), ValueError, "layout"),
        (lambda: new(picks, layout="flat", alignment=8), ValueError, "alignment"),
        (lambda: new(picks.float(), layout="flat"), ValueError, "int32 or int64"),
        (lambda: new(picks, torch.zeros(2).int(), layout="flat"), ValueError, r"must be \[1\]"),
        (lambda: switch.dispatch(new(picks[:, :0], layout="flat"), rows, None), ValueError, "at least one expert"),
        (
            lambda: switch.dispatch(new(picks.repeat(2, 1), layout="flat"), rows.repeat(2, 1), None),
            ValueError,
            "4 rows",
        ),
        (lambda: switch.dispatch(routing, rows[:1], None), ValueError, r"tokens must be \[2, any\]"),
        (lambda: switch.dispatch(routing, rows, rows), ValueError, r"topk_weights must be \[2, 1\]"),
        (lambda: switch.dispatch(routing, rows.double().requires_grad_(), None), TypeError, "detach"),
        (lambda: switch.dispatch(routing, rows, None, out=(rows.half(), None, None)), ValueError, "rows of `out`"),
        (lambda: switch.dispatch(routing, rows, None, out=(rows, rows, None)), ValueError, "weights to send"),
        (lambda: TokenSwitch(None, 2, 2, 4).combine(routing, rows), ValueError, "this switch"),
        (lambda: switch.combine(routing, rows.int()), TypeError, "bfloat16"),
        (
            lambda: switch.dispatch((new(ids := picks + 0, layout="flat"), ids.zero_())[0], rows, None),
            RuntimeError,
            "clone",
        ),
        (lambda: routing.counts, RuntimeError, "after the first dispatch"),
        (lambda: switch.dispatch(routing, rows, None, out=(rows, None, None)), ValueError, "overlap"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert switch.combine(routing, switch.dispatch(routing, rows, None)[0]).equal(rows)
