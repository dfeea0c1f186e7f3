"""Ranks that use NCCL's C interface on GPU 0: nccl_ranks.py SCENE RANKS."""

import ctypes
import faulthandler
import multiprocessing
import os
import pathlib
import random
import struct
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_void_p

import torch
import vllm_parts

REMOTE_ERROR, IN_PROGRESS, UNSET = 6, 7, -(1 << 31)
NAMES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2"
DTYPES = [getattr(torch, name) for name in NAMES.split()]
KINDS = ["AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "AlltoAll", "Gather", "Scatter"]
CALLS = int(os.environ.get("WARPRING_NCCL_CALLS", 3000))


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Library:
    def __init__(self, name):
        self.raw = ctypes.CDLL(name)

    def __getattr__(self, name):
        def call(*arguments):
            status = getattr(self.raw, f"nccl{name}")(*arguments)
            assert status in (0, IN_PROGRESS), f"nccl{name} gave {status}"

        setattr(self, name, call)
        return call

    def state(self, comm):
        self.CommGetAsyncError(comm, byref(found := c_int()))
        return found.value

    def settle(self, comm):
        while (state := self.state(comm)) == IN_PROGRESS:
            time.sleep(0.001)
        assert state == 0
        return comm

    def unblocked(self):
        """A configuration of release 2.17."""
        return struct.pack("QIIiiiiP", 40, 0xCAFEBEEF, 21700, 0, UNSET, UNSET, UNSET, 0)

    def add_up(self, comm, values, stream=None):
        at, stream = c_void_p(values.data_ptr()), c_void_p((stream or torch.cuda.current_stream()).cuda_stream)
        self.AllReduce(at, at, c_size_t(values.numel()), DTYPES.index(values.dtype), 0, comm, stream)


nccl, real = Library("libnccl.so.2"), Library("libwarpring-next-nccl.so")


def served():
    tallies = [
        struct.unpack("3Q", file.read_bytes()) for file in pathlib.Path(os.environ["WARPRING_TALLIES"]).iterdir()
    ]
    return sum(count for count, _, process in tallies if process == os.getpid())


def new_id():
    if rank == 0:
        nccl.GetUniqueId(byref(shared_id))
    barrier.wait()
    own = Id.from_buffer_copy(shared_id)
    barrier.wait()
    return own


def join(library=nccl):
    library.CommInitRank(byref(comm := c_void_p()), size, new_id(), rank)
    return comm


def check_served(comm, ranks):
    before, values = served(), torch.full([1000], rank + 1.0, device="cuda")
    nccl.add_up(comm, values)
    assert values.eq(sum(ranks) + len(ranks)).all() and served() == before + 1


def random_call(draw, pools):
    """Gives what makes it with a library, its two outputs, and how far they may differ."""
    kind, dtype, op, root = draw.choice(KINDS + ["Shift"]), draw.randrange(12), draw.randrange(6), draw.randrange(size)
    count = int(2 ** draw.uniform(0, 19 if draw.random() < 0.02 else 13)) * (draw.random() < 0.99)
    width, is_in_place = DTYPES[dtype].itemsize, draw.random() < 0.3 and kind in KINDS[:5]
    part, skew, start = count * width, draw.choice([0, 0, 0, 1, 3]) * width, draw.randrange(64) * width
    whole = part * (1 if kind in ("AllReduce", "Broadcast", "Reduce", "Shift") else size)
    source = pools[dtype][start : start + skew + whole + 16]
    outputs = [source.clone() for _ in range(2)] if is_in_place else [torch.zeros_like(source) for _ in range(2)]

    def make(library, comm, output):
        to, stream = output.data_ptr() + skew, c_void_p(torch.cuda.current_stream().cuda_stream)
        at = to if is_in_place else source.data_ptr()
        at += rank * part * (is_in_place and kind == "AllGather")
        to += rank * part * (is_in_place and kind == "ReduceScatter")
        at, to, length, own_op = c_void_p(at), c_void_p(to), c_size_t(count), c_int(op)
        if kind == "Shift":
            library.GroupStart()
            library.Send(at, length, dtype, (rank + 1) % size, comm, stream)
            library.Recv(to, length, dtype, (rank - 1) % size, comm, stream)
            return library.GroupEnd()
        if op == 5:
            library.RedOpCreatePreMulSum(byref(own_op), c_void_p(pools[dtype].data_ptr()), dtype, 0, comm)
        more = [own_op] * ("Reduce" in kind) + [root] * (kind in ("Broadcast", "Reduce", "Gather", "Scatter"))
        getattr(library, kind)(at, to, length, dtype, *more, comm, stream)
        if op == 5:
            library.RedOpDestroy(own_op, comm)

    rounds = "Reduce" in kind and DTYPES[dtype].is_floating_point
    return make, outputs, DTYPES[dtype] if rounds else None, (kind, dtype, op, count, is_in_place)


def random_calls():
    comms, draw, verdicts = [join(nccl), join(real)], random.Random(size), []
    torch.manual_seed(rank)
    values = torch.rand((size << 19) + 128, device="cuda") / 2 + 0.5
    noise = torch.randint(256, [8 * len(values)], dtype=torch.uint8, device="cuda")
    pools = [values.to(dtype).view(torch.uint8) if dtype.is_floating_point else noise for dtype in DTYPES]
    left = CALLS
    while left > 0:
        calls = [random_call(draw, pools) for _ in range(draw.choice([1, 1, 1, 1, 2, 5]))]
        if draw.random() < 0.05:
            # Alike, so that they coalesce.
            seed = draw.random()
            calls += [random_call(random.Random(seed), pools) for _ in range(6)]
        for side, library in enumerate([nccl, real]):
            if len(calls) > 1:
                library.GroupStart()
            for make, outputs, *_ in calls:
                make(library, comms[side], outputs[side])
            if len(calls) > 1:
                library.GroupEnd()
        for _, (ours, theirs), dtype, call in calls:
            if dtype:
                apart = torch.dist(ours.view(dtype).double(), theirs.view(dtype).double(), torch.inf)
                verdicts.append((apart <= size * size * torch.finfo(dtype).eps / 2, call))
            else:
                verdicts.append((ours.eq(theirs).all(), call))
        left -= len(calls)
        if len(verdicts) > 1000 or left <= 0:
            are_right = torch.stack([verdict for verdict, _ in verdicts]).tolist()
            assert all(are_right), verdicts[are_right.index(False)][1]
            verdicts.clear()
    assert served() > CALLS / 10
    nccl.CommDestroy(comms[0]), real.CommDestroy(comms[1])


def ways_of_making():
    everyone, half = range(size), range(rank % 2, size, 2)
    nccl.CommInitRankConfig(byref(unblocked := c_void_p()), size, new_id(), rank, nccl.unblocked())
    check_served(nccl.settle(unblocked), everyone)
    nccl.CommInitRankScalable(byref(blocking := c_void_p()), size, rank, 1, byref(new_id()), None)
    check_served(blocking, everyone)
    for parent in (blocking, unblocked):
        nccl.CommSplit(parent, rank % 2, -rank, byref(part := c_void_p()), None)
        nccl.settle(parent)
        check_served(part, half)
        nccl.CommSplit(parent, 0 if rank else -1, 0, byref(rest := c_void_p()), None)
        nccl.settle(parent)
        if rank:
            check_served(rest, everyone[1:])
            nccl.CommShrink(parent, (c_int * 1)(0), 1, byref(shrunk := c_void_p()), None, 0)
            nccl.settle(parent)
            check_served(shrunk, everyone[1:])
    barrier.wait()


def one_thread():
    streams, values = [torch.cuda.Stream() for _ in range(2)], torch.ones(2, 1000, device="cuda")
    all_at_once, grouped, name = (c_void_p * 2)(), [c_void_p(), c_void_p()], new_id()
    nccl.CommInitAll(all_at_once, 2, (c_int * 2)(0, 0))
    nccl.GroupStart(), [nccl.CommInitRank(byref(grouped[at]), 2, name, at) for at in range(2)], nccl.GroupEnd()
    for comms in ([c_void_p(comm) for comm in all_at_once], grouped):
        torch.cuda.synchronize()
        nccl.GroupStart(), [nccl.add_up(comms[at], values[at], streams[at]) for at in range(2)], nccl.GroupEnd()
        [nccl.CommDestroy(comm) for comm in comms]
    assert values.eq(4).all() and served() == 4


def unordered_graphs():
    """NCCL orders a communicator's replays and eager calls, on whichever streams they are."""
    comm, values = join(), torch.zeros(3, 1 << 14, device="cuda")
    streams, graphs = [torch.cuda.Stream() for _ in range(3)], [torch.cuda.CUDAGraph() for _ in range(2)]
    torch.cuda._sleep(1), torch.cuda.synchronize()
    for at, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            values[at].fill_(at + rank), nccl.add_up(comm, values[at]), nccl.add_up(comm, values[at])
    for step in range(50):
        for at, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(300_000 * ((at + rank + step) % 3))
                graphs[at].replay() if at < 2 else (values[2].fill_(step), nccl.add_up(comm, values[2]))
        torch.cuda.synchronize()
        expected = [size * sum(range(at, at + size)) for at in range(2)] + [size * step]
        assert values.T.eq(torch.tensor(expected, device="cuda")).all()
    assert served() == 54


def awkward_calls():
    """Only rank 0's gather is in place, and only its group is on one stream."""
    comm, values, streams = join(), torch.zeros(3, size, 1000, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    at = c_void_p(values[0].fill_(rank).data_ptr())
    nccl.AllGather(at, at, c_size_t(1000), 7, comm, None)
    assert values[0].T.eq(torch.arange(size, device="cuda")).all()
    streams = [streams[0], streams[rank > 0]]
    nccl.GroupStart()
    for some, stream in zip(values[1:], streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000 * (stream != streams[0])), some.fill_(1), nccl.add_up(comm, some)
    nccl.GroupEnd()
    with torch.cuda.stream(streams[1]):
        assert values[1:].eq(size).all() and served() == 3


def one_sum():
    nccl.add_up(join(), values := torch.ones(1000, device="cuda"))
    assert values.eq(size).all()


def any_batch():
    comm = join()
    torch.manual_seed(rank)
    values = torch.randn(1 << 25, device="cuda").bfloat16()
    sums = [values[:count].clone() for count in (4096, 1 << 18, len(values))]
    [nccl.add_up(comm, some) for some in sums]
    assert all(some.equal(sums[-1][: len(some)]) for some in sums) and served() == 3


def slow_and_dead():
    comm, done = join(), torch.cuda.Event()
    time.sleep(2 * (rank == 1))
    check_served(comm, range(size))
    values = torch.ones(1000, device="cuda")
    barrier.wait()
    if rank == size - 1:
        os._exit(0)
    started = time.monotonic()
    nccl.add_up(comm, values), done.record()
    while (state := nccl.state(comm)) == 0:
        assert time.monotonic() - started < 20
    print(f"ncclRemoteError after {time.monotonic() - started:.2f} s")
    nccl.raw.ncclGetLastError.restype = ctypes.c_char_p
    assert state == REMOTE_ERROR and f"rank {size - 1} died" in nccl.raw.ncclGetLastError(comm).decode()
    time.sleep(0.3)
    assert not done.query()
    nccl.CommShrink(comm, (c_int * 1)(size - 1), 1, byref(survivors := c_void_p()), None, 1)
    nccl.CommAbort(comm), done.synchronize()
    check_served(survivors, range(size - 1))


def aborted():
    comm, values = join(), torch.ones(1000, device="cuda")
    check_served(comm, range(size))
    if rank == 0:
        threading.Timer(0.3, nccl.CommAbort, [comm]).start()
        nccl.add_up(comm, values), torch.cuda.synchronize()
        assert values.isnan().all()
    barrier.wait()


def vllm_graph():
    store = f"file://{os.environ['XDG_CACHE_HOME']}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    comm = vllm_parts.load("pynccl").PyNcclCommunicator(torch.distributed.group.WORLD, 0)
    own, gathered = torch.ones(4, 1024, device="cuda").bfloat16(), torch.ones(3, 1024, device="cuda").bfloat16()
    graph, before = torch.cuda.CUDAGraph(), served()
    with torch.cuda.graph(graph):
        total = comm.all_reduce(own)
        comm.all_gatherv(gathered, own[: rank + 1], [1, 2])
    for step in range(5):
        own.fill_(step + rank), graph.replay()
        assert total.eq(2 * step + 1).all() and gathered[:, -1].tolist() == [step, step + 1, step + 1]
    assert served() > before
    del graph
    comm.destroy()


def play(own):
    global rank
    rank = own
    faulthandler.dump_traceback_later(30 + CALLS / 1000, exit=True)
    torch.cuda.set_device(0), torch.zeros(1, device="cuda")
    globals()[sys.argv[1]]()


if __name__ == "__main__":
    size, fork = int(sys.argv[2]), multiprocessing.get_context("fork")
    barrier, shared_id = fork.Barrier(size, timeout=60), fork.RawValue(Id)
    ranks = [fork.Process(target=play, args=[rank]) for rank in range(size)]
    [process.start() for process in ranks], [process.join() for process in ranks]
    sys.exit(any(process.exitcode for process in ranks))
