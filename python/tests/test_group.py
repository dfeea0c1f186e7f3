"""`Group` from Python. The ranks are threads; tests/common/collectives.rs checks the collectives themselves."""

import array
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from conftest import LONG

import warpring


def on_three_ranks(play, device="cpu"):
    def run(rank):
        # On one stream, a rank's kernel would keep the others' from running.
        stream = contextlib.nullcontext() if device == "cpu" else torch.cuda.stream(torch.cuda.Stream())
        with stream, warpring.Group.join("g", rank, 3, LONG, device=device) as group:
            group.timeout = 10
            play(group)

    with ThreadPoolExecutor(3) as pool:
        for done in [pool.submit(run, rank) for rank in range(3)]:
            done.result()


def test_every_call_takes_tensors_in_any_strides(device):
    def play(group):
        def tensor(values):
            """A strided tensor, made with no kernel: a first launch would stall behind another thread's wait."""
            return torch.tensor([[value, -1] for value in values], dtype=torch.float32).to(device)[:, 0]

        def check(found, expected):
            group.synchronize()
            assert found.tolist() == expected

        rank = group.rank
        group.all_reduce(value := tensor([rank, 2]), scale=0.5)
        check(value, [1.5, 3])
        group.reduce(value := tensor([rank, 2]), 1, "max")
        check(value, [2 if rank == 1 else rank, 2])
        group.broadcast(value := tensor([rank, 2]), 2)
        check(value, [2, 2])
        group.all_gather(output := tensor([0] * 3), tensor([rank]))
        check(output, [0, 1, 2])
        group.gather(output if rank == 0 else None, tensor([rank + 5]), 0)
        group.scatter(value := tensor([0]), output if rank == 0 else None, 0)
        check(value, [rank + 5])
        group.reduce_scatter(value, tensor([1, 2, 3]), "product")
        check(value, [(rank + 1) ** 3])
        group.reduce_scatter_parts(value := tensor([0] * (rank + 1)), [tensor([rank] * n) for n in (1, 2, 3)], "avg")
        check(value, [1] * (rank + 1))
        group.all_to_all(output := tensor([0] * (3 * rank + 3)), tensor([rank] * 6), [rank + 1] * 3, [1, 2, 3])
        check(output, sorted([0, 1, 2] * (rank + 1)))
        outputs = [tensor([0, 0]) if (rank, peer) == (1, 0) else None for peer in range(3)]
        group.all_to_all_parts(outputs, [tensor([7, 8]) if (rank, peer) == (0, 1) else None for peer in range(3)])
        if rank == 1:
            check(outputs[0], [7, 8])
        group.send(tensor([rank]), (rank + 1) % 3, tag=4)
        check(group.recv((rank + 2) % 3, tag=4), [(rank + 2) % 3])
        group.barrier()

    strided = torch.zeros(2, 2, device=device)[:, 0]
    strided.copy_(strided.contiguous())
    on_three_ranks(play, device)


def test_arrays_buffers_bools_and_complex_numbers_go():
    def play(group):
        group.all_reduce(values := numpy.full((2, 2), 1 + 2j).T)
        group.all_reduce(flags := numpy.array([group.rank == 0, False]))
        group.all_reduce(words := array.array("i", [1 << group.rank]), "xor")
        group.broadcast(text := b"abc" if group.rank == 0 else bytearray(3), 0)
        assert (values == 3 + 6j).all() and flags.tolist() == [True, False] and words[0] == 7 and text == b"abc"

    on_three_ranks(play)


def test_all_reduce_takes_a_contiguous_tensor_as_it_reads():
    def play(group):
        # Only rank 0's memory differs from its values, so a reduction of the memory would be wrong.
        is_odd = group.rank == 0
        for value, expected in [
            (torch.tensor([1 - 2j]).conj() if is_odd else torch.tensor([1 + 2j]), [3 + 6j]),
            (torch.tensor([-2j]).conj().imag if is_odd else torch.tensor([2.0]), [6]),
            (torch.arange(4.0)[2:], [6, 9]),
            (torch.ones(1, requires_grad=True), [3]),
            (torch.tensor(2), 6),
            (torch.ones(0), []),
        ]:
            group.all_reduce(value)
            assert value.tolist() == expected
        for odd in torch.ones(2).to_sparse(), torch.ones(2, device="meta"):
            with pytest.raises(TypeError, match="only dense"):
                group.all_reduce(odd)

    on_three_ranks(play)


def test_a_bad_argument_names_itself_and_a_disagreement_names_the_rank():
    def play(group):
        ones = torch.ones(3)
        for call, error, text in [
            (lambda: group.all_reduce(ones, "mean"), ValueError, "not 'mean'"),
            (lambda: group.all_reduce(ones, "max", scale=2), ValueError, "only a sum"),
            (lambda: group.all_reduce([ones]), TypeError, "not a list"),
            (lambda: group.all_reduce(bytearray(3)), TypeError, "plain bytes"),
            (lambda: group.all_gather(ones, torch.ones(1).int()), TypeError, "one dtype"),
            (lambda: group.all_to_all(ones, ones), ValueError, "overlap"),
            (lambda: group.all_to_all(ones, ones + 1, [1, 1, 2]), ValueError, "do not add up"),
            (lambda: group.broadcast(ones, -1), ValueError, "root"),
            (lambda: group.send(ones, group.rank), ValueError, "not another rank"),
        ]:
            with pytest.raises(error, match=text):
                call()
        group.barrier()
        with pytest.raises(warpring.Mismatch, match=r"rank 2 called all_reduce \(sum\) of 2 f32"):
            group.all_reduce(ones[:2] if group.rank == 2 else ones)

    on_three_ranks(play)


def test_a_split_gives_groups_of_their_own(device):
    def play(group):
        with pytest.raises(ValueError, match="color"):
            group.split(1 << 32)
        part = group.split(None if group.rank == 1 else 0, -group.rank)
        assert (part is None) == (group.rank == 1)
        if part:
            with part:
                assert (part.old_ranks, part.size, part.device, part.timeout) == ((2, 0), 2, group.device, 10)
                part.send(group.rank, 1 - part.rank)
                assert part.recv(1 - part.rank) == 2 - group.rank
        group.barrier()

    on_three_ranks(play, device)


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("1 / 0", 1, warpring.PeerDied),
        ("group.abort()", 0, warpring.PeerDied),
        ("sys.exit('disk full')", 1, warpring.PeerDied),
        ("def main(own): sys.exit(3)\nmain(globals().pop('group'))", 3, warpring.PeerDied),
        ("group.close()", 0, warpring.Closed),
        ("del group", 0, warpring.Closed),
        ("pass", 0, warpring.Closed),
    ],
)
@pytest.mark.parametrize("asks_first", [False, True])
def test_a_rank_that_never_used_a_channel_ends_it_as_its_program_ends(peer, ending, status, error, asks_first):
    other = peer(f'group = warpring.Group.join("g", 1, 2); group.barrier()\n{ending}')
    with warpring.Group.join("g", 0, 2, LONG) as group:
        if asks_first:
            group.channel(1)
        group.barrier()
        other.finish(status)
        with pytest.raises(error):
            group.recv(1, timeout=LONG)


def test_a_batch_of_sends_and_receives_reaches_every_rank_and_this_one(device):
    def play(group):
        own, everyone = torch.full((300_000,), float(group.rank)).to(device), range(3)
        parts = [torch.empty_like(own) for _ in everyone]
        group.send_recv([(own, rank) for rank in everyone], zip(parts, everyone, strict=True))
        group.synchronize()
        assert [part.cpu().unique().tolist() for part in parts] == [[0], [1], [2]]
        with pytest.raises(ValueError, match="overlaps another"):
            group.send_recv([(own, 0)], [(own[1:], 1)])
        with pytest.raises(ValueError, match="no rank 3"):
            group.send_recv([(own, 0), (own, 3)])
        group.barrier()

    on_three_ranks(play, device)
