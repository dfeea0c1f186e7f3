"""Seeded random programs against a model: every value that is used is right, and nothing is lost without an error.

A program sends, shares, receives, relays, puts, gets and reduces, with a partner process. At any step it may swap a
storage, cap its memory, take a signal, end its ring or kill the partner. WARPRING_PROGRAMS=START:STOP chooses the
seeds.
"""

import collections
import contextlib
import ctypes
import faulthandler
import logging
import multiprocessing
import os
import queue
import random
import resource
import signal
import time

import pytest
import torch

import warpring

PATIENCE = 20
# Elements: a packet, part of a slot, a few slots, and more than the ring.
SIZES = [2, 100, 2500, 1 << 18]
RING = {"slots": 32, "slot_bytes": 4096}
MOST_WAITING = 5
ENDED = (warpring.Closed, warpring.PeerDied)
M_MMAP_THRESHOLD = -3
ARMED, BALLAST = [], []


class Alarm(Exception):
    pass


def ramp(number, size, device="cpu"):
    return torch.arange(number, number + size, dtype=torch.int32, device=device)


def shaped(form, tensor):
    """A lone tensor, a strided one, or a container."""
    if form == "strided":
        return torch.stack([tensor, tensor], 1)[:, 0]
    return collections.OrderedDict(data=tensor, more=[tensor[:1].clone(), "text"]) if form == "dict" else tensor


def tensor_of(value):
    return value["data"] if isinstance(value, dict) else value


def number_of(tensor, size):
    number = int((tensor := tensor.cpu())[0])
    assert tensor.equal(ramp(number, size)), f"message {number} is torn"
    return number


class Side:
    """What both processes can do."""

    def __init__(self, items, device):
        self.items, self.device = items, device
        self.pool, self.tx, self.group = warpring.MemoryPool(device), None, None

    def open(self, name, device):
        self.tx = warpring.Producer.open(name, PATIENCE, device=device)
        self.tx.timeout = PATIENCE

    def make(self, how, number, size, form):
        device = self.device if how == "put" else self.tx.device
        tensor = ramp(number, size, device)
        if how == "share" and device == self.device:
            tensor = self.pool.empty(size, torch.int32).copy_(tensor)
        return shaped(form, tensor)

    def give(self, how, value):
        self.items.put(value) if how == "put" else self.tx.send(value) if how == "send" else self.tx.share(value)

    def swap(self, value):
        """The tensor loses its memory, and new ones are made where that may have been."""
        size, device = len(tensor_of(value)), tensor_of(value).device
        tensor_of(value).data = torch.empty(1, dtype=torch.int32, device=device)
        self.pool.empty(size, torch.int32).fill_(-1), torch.full((size,), -1, dtype=torch.int32, device=device)

    def emit(self, how, number, size, form, swaps):
        self.give(how, value := self.make(how, number, size, form))
        if swaps:
            self.swap(value)
        # What is only queued on a GPU would not outlive this process.
        if self.tx:
            self.tx.synchronize()

    def end(self, how):
        tx, self.tx = self.tx, None
        if tx:
            tx.synchronize()
            with contextlib.suppress(*ENDED):
                tx.close() if how == "close" else tx.abort()

    def join(self, name, rank):
        self.group = warpring.Group.join(name, rank, 2, PATIENCE, device=self.device)
        self.group.timeout = PATIENCE

    def leave(self):
        group, self.group = self.group, None
        if group:
            group.abort()

    def collective(self, kind, number, size):
        """False if it has failed."""
        own = ramp(number * (self.group.rank + 1), size, self.device)
        expected = [ramp(number * (rank + 1), size) for rank in range(2)]
        try:
            if kind == "all_gather":
                self.group.all_gather(result := own.new_zeros(2 * size), own)
                self.swap(own)
            else:
                self.group.all_reduce(result := own) if kind == "all_reduce" else self.group.broadcast(result := own, 1)
            used = result.cpu()
        except (warpring.Error, Alarm):
            return False
        right = {"all_gather": torch.cat(expected), "all_reduce": sum(expected), "broadcast": expected[1]}[kind]
        assert used.equal(right), f"{kind} {number} is wrong"
        return True


def serve(pipe, items, device):
    torch.set_num_threads(1)
    logging.disable()
    side = Side(items, device)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(side, method)(*arguments))


class Partner:
    def __init__(self, device):
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context, self.items = multiprocessing.get_context("forkserver"), warpring.Queue()
        context.set_forkserver_preload(["pytest", "torch", "warpring"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.items, device), daemon=True)
        self.process.start()
        self.is_alive = True

    def begin(self, method, *arguments):
        self.pipe.send((method, arguments))

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.pipe.recv()

    def kill(self):
        assert self.process.is_alive(), "the partner has failed by itself"
        self.process.kill()
        self.process.join()
        self.is_alive = False


class Line:
    """The model of a ring or a queue: what went in, and whether that is sure, and what has come out."""

    def __init__(self):
        self.sent, self.used = {}, []

    def has_one(self):
        return sum(self.sent.values()) > len(self.used)

    def has_room(self):
        return len(self.sent) < len(self.used) + MOST_WAITING

    def check(self, size):
        got = [number_of(tensor, size) for tensor in self.used]
        expected = [number for number, is_sure in self.sent.items() if is_sure or number in got]
        assert got == expected, f"{self.sent} went in, and {got} came out"


class Program:
    def __init__(self, seed, own, partner, tally, folder):
        self.own, self.partner, self.tally, self.name = own, partner, tally, f"{folder}/{seed}"
        self.random = choose = random.Random(seed)
        self.size, self.form = (
            choose.choices(SIZES, [4, 4, 4, 1])[0],
            choose.choice(["lone", "lone", "strided", "dict"]),
        )
        self.will_kill = choose.random() < 0.04
        self.is_remote, self.may_share = self.will_kill or choose.random() < 0.3, choose.random() < 0.5
        self.ring, self.items, self.relayed, self.ending, self.number = Line(), Line(), [], None, 0

    def run(self):
        choose, device = self.random, self.own.device
        self.rx = warpring.Consumer.create(self.name, device=device, **RING)
        self.sink = warpring.Consumer.create(f"{self.name}.sink", **RING)
        self.out = warpring.Producer.open(self.sink.name, PATIENCE, device=device)
        self.rx.timeout = self.out.timeout = self.sink.timeout = PATIENCE
        self.on_sender("open", self.name, choose.choice(["cpu", device]))
        self.buffer = shaped(self.form, ramp(0, self.size, device))
        steps = [self.emit, self.receive, self.get, self.collective, self.end]
        for step in choose.choices(steps, [10, 7, 3, 2, 1], k=choose.randint(3, 16)):
            step()
        self.finish()

    def on_sender(self, method, *arguments):
        self.partner.call(method, *arguments) if self.is_remote else getattr(self.own, method)(*arguments)

    def attempt(self, call, *hazards):
        """A list of its result, which is empty if a hazard has made it raise."""
        hazard, results = self.random.choice([None, *hazards]), []
        try:
            try:
                if hazard == "signal":
                    ARMED.append(True)
                    signal.setitimer(signal.ITIMER_REAL, 1e-6 * 300 ** self.random.random())
                elif hazard == "cap":
                    cap_memory(self.own.device, True)
                results.append(call())
            finally:
                ARMED.clear()
        except Alarm:
            pass
        except (MemoryError, OSError, RuntimeError) as error:
            if hazard != "cap" or isinstance(error, (*ENDED, TimeoutError)):
                raise
        finally:
            if hazard == "cap":
                cap_memory(self.own.device, False)
        self.tally[f"calls ended by a {hazard}"] += not results
        return results

    def dies_in(self, *call):
        """Whether the partner is killed at some point of this call."""
        if not (self.will_kill and self.partner.is_alive and self.random.random() < 0.3):
            return False
        self.partner.begin(*call)
        time.sleep(self.random.random() * 1e-3)
        self.partner.kill()
        self.ending = self.ending or "kill"
        self.tally["kills"] += 1
        return True

    def emit(self):
        is_small = self.size < SIZES[-1]
        how = self.random.choice(["put", *["send"] * 2 * is_small, *["share"] * 2 * (self.may_share or not is_small)])
        line = self.items if how == "put" else self.ring
        if not line.has_room() or (self.ending and how != "put"):
            return
        self.number += 1
        order, swaps = (how, self.number, self.size, self.form), self.random.random() < 0.5
        self.tally[how] += 1
        self.tally["swaps"] += swaps
        if self.dies_in("emit", *order, swaps):
            line.sent[self.number] = False
        elif self.is_remote and self.partner.is_alive:
            self.partner.call("emit", *order, swaps)
            line.sent[self.number] = True
        else:
            value = self.own.make(*order)
            is_sure = bool(self.attempt(lambda: self.own.give(how, value), "signal"))
            # A `send` that has raised has sent nothing. The others may have been done.
            if is_sure or how != "send":
                line.sent[self.number] = is_sure
            if swaps:
                self.own.swap(value)

    def receive(self):
        if self.ring.has_one():
            self.take(self.random.choice(["recv", "recv_into", "borrow", "relay"]))

    def take(self, how, hazards=("signal", "cap")):
        rx, buffer = self.rx, self.buffer
        if how == "borrow" and self.size == SIZES[2]:
            how = "recv"
        if how == "borrow":
            with rx.borrow() as view:
                got = [tensor_of(view).clone()]
        else:
            got = self.attempt(lambda: rx.recv() if how == "recv" else (rx.recv_into(buffer), buffer)[1], *hazards)
        self.tally[how] += len(got)
        # A send that was queued may die with its process. A plain read must then raise.
        self.ring.used += [tensor_of(value).to("cpu" if self.ending == "kill" else None, copy=True) for value in got]
        if got and how == "relay" and self.size < SIZES[-1]:
            self.out.send(buffer)
            self.relayed.append((tensor_of(self.sink.recv()), self.ring.used[-1]))

    def get(self):
        if self.items.has_one():
            got = self.attempt(lambda: self.own.items.get(timeout=PATIENCE), "signal", "cap")
            self.items.used += map(tensor_of, got)
            self.tally["get"] += len(got)

    def collective(self):
        own, partner = self.own, self.partner
        if not partner.is_alive:
            return
        if not own.group:
            partner.begin("join", f"{self.name}.{self.number}", 1)
            own.join(f"{self.name}.{self.number}", 0)
            partner.pipe.recv()
        self.number += 1
        call = self.random.choice(["all_reduce", "all_gather", "broadcast"]), self.number, self.size
        fate = self.random.choices(["none", "leaves", "signal"], [30, 1, 1])[0]
        if not self.dies_in("collective", *call):
            partner.begin("leave") if fate == "leaves" else partner.begin("collective", *call)
        has_passed = self.attempt(lambda: own.collective(*call), *["signal"] * 9 * (fate == "signal")) == [True]
        assert has_passed or fate != "none" or not partner.is_alive, "a collective has failed for no reason"
        self.tally["collectives" if has_passed else "failed collectives"] += 1
        if fate != "none" or not partner.is_alive:
            own.leave()
        if partner.is_alive:
            assert partner.pipe.recv() or fate != "none"
            if fate != "none":
                partner.call("leave")

    def end(self):
        if not self.ending:
            self.ending = self.random.choice(["close", "abort"])
            self.on_sender("end", self.ending)

    def finish(self):
        if self.own.device != "cpu" and self.form != "dict" and not (self.ending or self.may_share):
            self.relay_ahead()
        self.end()
        with pytest.raises(warpring.Closed if self.ending == "close" else warpring.PeerDied):
            while True:
                self.take(self.random.choice(["recv", "recv_into", "relay"]), ())
        with contextlib.suppress(queue.Empty):
            while True:
                self.items.used.append(tensor_of(self.own.items.get_nowait()))
        self.ring.check(self.size), self.items.check(self.size)
        assert all(forwarded.equal(received.cpu()) for forwarded, received in self.relayed)
        self.out.abort()
        with pytest.raises(warpring.PeerDied):
            raise AssertionError(f"{self.sink.recv()} was forwarded, and never received")
        self.rx.close(), self.sink.close()

    def relay_ahead(self):
        """A receive and a send are queued for a message that never comes."""
        if self.size < SIZES[-1]:
            while self.ring.has_one():
                self.take("recv_into", ())
            self.rx.post_ahead = True
            self.rx.recv_into(self.buffer), self.out.send(self.buffer)
            self.ending = "abort"
            self.partner.call("end", "abort") if self.is_remote else self.own.tx.abort()
            with pytest.raises(warpring.PeerDied):
                self.rx.synchronize()
            torch.cuda.synchronize()
            self.tally["relays ahead"] += 1


def on_alarm(*_):
    if ARMED:
        ARMED.clear()
        raise Alarm


def cap_memory(device, is_capped):
    """On the host it leaves room for small things only, and on a GPU for nothing."""
    if device != "cpu":
        BALLAST.clear()
        torch.cuda.set_per_process_memory_fraction(0.0 if is_capped else 1.0)
        for size in (1 << 20, 1 << 16, 1 << 12, 1) * is_capped:
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    BALLAST.append(torch.empty(size, dtype=torch.uint8, device=device))
    elif is_capped:
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (768 << 10), resource.RLIM_INFINITY))
    else:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def run_programs(device, seeds, folder, answer):
    torch.set_num_threads(1)
    logging.disable()
    # So that a large array takes new address space, which a cap can refuse.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 512 << 10)
    signal.signal(signal.SIGALRM, on_alarm)
    tally, own, partner = collections.Counter(), Side(None, device), None
    for seed in seeds:
        if not (partner and partner.is_alive):
            own.leave()
            own.items = (partner := Partner(device)).items
        try:
            Program(seed, own, partner, tally, folder).run()
        except BaseException as error:
            error.add_note(f"in the program with seed {seed}")
            raise
    answer.send(dict(+tally))


@pytest.mark.kills
def test_random_programs_use_only_right_values_and_lose_none(device, tmp_path):
    faulthandler.cancel_dump_traceback_later()
    seeds = range(*map(int, os.environ.get("WARPRING_PROGRAMS", "0:1500" if device == "cpu" else "0:150").split(":")))
    context = multiprocessing.get_context("spawn")
    answers, answer = context.Pipe(False)
    process = context.Process(target=run_programs, args=(device, seeds, tmp_path, answer))
    process.start()
    process.join(120 + len(seeds))
    process.kill()
    assert process.exitcode == 0
    print(tally := answers.recv())
    happened = {"send", "share", "put", "recv", "recv_into", "borrow", "relay", "get", "collectives", "swaps", "kills"}
    assert happened | {"calls ended by a signal", "calls ended by a cap", "failed collectives"} <= tally.keys()
