"""Signals, forks, deaths, early reuse and containers."""

import collections
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from conftest import GPU, LONG

import warpring

WAITS = {
    "open": 'warpring.Consumer.open("nobody")',
    "accept": 'warpring.Channel.create("nobody")',
    "listen": 'warpring.Listener.bind("nobody").wait()',
    "empty receive": "rx.recv()",
    "full send": "[tx.send(b'x') for _ in range(100_000)]",
    "inside a long message": "tx.send(bytes(1 << 20)); tx.synchronize()",
    "flush": "tx.send(b'x'); tx.flush()",
    "get": "warpring.Queue().get()",
    "put": "q = warpring.Queue(1); q.put(1); q.put(2)",
    "join": 'warpring.Group.join("nobody", 0, 2)',
}
ON_GPU = ["empty receive", "full send", "inside a long message"]


@pytest.mark.parametrize(
    ("wait", "device"), [(wait, "cpu") for wait in WAITS] + [pytest.param(w, "cuda:0", marks=GPU.marks) for w in ON_GPU]
)
def test_ctrl_c_ends_a_wait_and_other_signals_do_not(peer, wait, device):
    child = peer(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        tx = warpring.Producer.create("r", slots=2, slot_bytes=64, device={device!r})
        rx = warpring.Consumer.open("r")
        try:
            print("waiting")
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("interrupted")
            tx.abort()
    """)
    assert child.hear() == "waiting"
    time.sleep(0.2)
    child.process.send_signal(signal.SIGUSR1)
    assert child.hear() == "handled"
    time.sleep(0.1)
    child.process.send_signal(signal.SIGINT)
    assert child.hear() == "interrupted"
    child.finish()


def test_a_handler_or_another_thread_can_close_a_waiting_end(ring):
    for arrange in (lambda close: threading.Timer(0.1, close).start(), close_on_alarm):
        tx, rx = ring()
        arrange(rx.close)
        with pytest.raises(warpring.Closed, match="in this process"):
            rx.recv()
        with pytest.raises(warpring.Closed, match="by the consumer"):
            while True:
                tx.send(b"x")


def close_on_alarm(close):
    signal.signal(signal.SIGALRM, lambda *_: close())
    signal.setitimer(signal.ITIMER_REAL, 0.1)


def test_a_forked_child_gets_an_error_and_disturbs_nothing(peer, device):
    code = f"""
        import threading
        tx = warpring.Producer.create("r", device={device!r})
        rx = warpring.Consumer.open("r")
        got = []
        waiter = threading.Thread(target=lambda: got.extend(rx))
        waiter.start()
        tx.send(b"before")
        time.sleep(0.1)
        if not os.fork():
            for call in (lambda: tx.send(b"child"), rx.recv, rx.peek, tx.flush):
                try:
                    call()
                except warpring.Error as error:
                    assert "fork" in str(error)
                else:
                    os._exit(1)
            rx.close()
            with warpring.Producer.create("own") as mine, warpring.Consumer.open("own") as back:
                mine.send(b"works")
                assert back.recv(10) == b"works"
            sys.exit(0)
        assert os.wait()[1] == 0
        tx.send(b"after")
        tx.close()
        waiter.join()
        assert got == [b"before", b"after"], got
    """
    peer(code).finish()


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        pytest.param("os.kill(os.getpid(), 9)", -9, warpring.PeerDied, marks=pytest.mark.kills),
        ("1 / 0", 1, warpring.PeerDied),
        ("with tx: sys.exit(3)", 3, warpring.PeerDied),
        ("sys.exit('disk full')", 1, warpring.PeerDied),
        ("def main(own): sys.exit(3)\nmain(globals().pop('tx'))", 3, warpring.PeerDied),
        ("try: tx.send(print)\nexcept TypeError: pass", 0, warpring.PeerDied),
        ("sys.exit(0)", 0, warpring.Closed),
        ("pass", 0, warpring.Closed),
    ],
)
def test_what_was_sent_arrives_and_then_how_the_producer_ended(peer, device, ending, status, error):
    rx = warpring.Consumer.create("r", device=device)
    peer(f'tx = warpring.Producer.open("r"); tx.send(b"last"); tx.synchronize()\n{ending}').finish(status)
    assert rx.recv(LONG) == b"last"
    with pytest.raises(error):
        rx.recv(LONG)


def test_a_short_lived_sender_loses_nothing_silently(peer):
    with pytest.raises(TimeoutError, match="consumer to come"), warpring.Producer.create("r") as tx:
        tx.timeout = 0.05
        tx.send(b"x")
    start = 'warpring._exit.GRACE = 0\ndef send(): tx = warpring.Producer.create("r"); tx.send(b"x"); return tx\n'
    forked = """(child := __import__("multiprocessing").get_context("fork").Process(target=send)).start()"""
    for code in "kept = send()", "send()", f"{forked}; child.join(); os._exit(child.exitcode)":
        assert "messages were not delivered" in peer(start + code).finish(1)


@pytest.mark.parametrize(("ending", "status", "heard"), [("pass", 0, "[1]"), ("sys.exit(3)", 3, "PeerDied")])
def test_a_program_that_ends_by_joining_its_consumer_does_not_hang(tmp_path, ending, status, heard):
    (tmp_path / "script.py").write_text(f"""if True:
        import multiprocessing, sys, warpring
        multiprocessing.get_context("fork").Process(target=lambda: print(list(warpring.Consumer.open("r")))).start()
        tx = warpring.Producer.create("r")
        tx.send(1), tx.wait_for_consumers()
        {ending}
    """)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=LONG)
    assert done.returncode == status and heard in done.stdout + done.stderr


@pytest.mark.gpu
def test_a_tensor_deleted_after_send_and_a_slow_reader_see_the_original_values(ring):
    tx, rx = ring("cuda:0", slots=1, slot_bytes=1 << 20)
    sending, reading, count = torch.cuda.Stream(), torch.cuda.Stream(), 1 << 18
    copies = torch.full((4, count), -1.0, device="cuda")
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for step in range(4):
        source = torch.full((count,), float(step), device="cuda")
        sending.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(sending):
            torch.cuda._sleep(10_000_000)
            tx.send(source)
        del source
        torch.full((count,), -2.0, device="cuda")
        with torch.cuda.stream(reading), rx.borrow() as slot:
            torch.cuda._sleep(40_000_000)
            copies[step].copy_(slot)
    rx.synchronize()
    assert [row.unique().tolist() for row in copies] == [[0], [1], [2], [3]]


def test_a_source_changed_after_send_arrives_as_it_was(ring, device):
    tx, rx = ring(device)
    sources = [torch.ones(1 << 16, device=device), torch.ones(8), torch.ones(1 << 16)]
    for source in sources:
        tx.send(source)
        source.zero_()
    assert [rx.recv().min() for _ in sources] == [1, 1, 1]


@pytest.mark.gpu
def test_tensors_in_expandable_segments_go(peer):
    rx = warpring.Consumer.create("r", device="cuda:0")
    code = 'import torch\nwith warpring.Producer.open("r") as tx: tx.send(torch.ones(1 << 24, device="cuda"))'
    child = peer(code, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert rx.recv(LONG).sum() == 1 << 24
    child.finish()


CONTAINER = ["unshare", "--pid", "--net", "--ipc", "--mount", "--fork", "--kill-child", "sh", "-c"]
CONTAINER += ['mount -t tmpfs -o size=256k none /dev/shm && exec "$@"', "sh"]


def test_a_container_with_a_tiny_dev_shm_needs_only_a_shared_directory(peer, tmp_path):
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    code = f"""
        import torch
        data = torch.arange(8.0)[:, None].expand(8, 1 << 18)
        loader = torch.utils.data.DataLoader(data, 4, num_workers=1, multiprocessing_context=warpring.get_context())
        with warpring.Producer.create({str(tmp_path / "shared")!r}) as tx:
            for batch in loader:
                tx.send(batch)
    """
    child = peer(code, CONTAINER, WARPRING_DIR="/dev/shm")
    with warpring.Consumer.open(tmp_path / "shared", LONG) as rx:
        assert [batch[:, -1].tolist() for batch in rx] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    child.finish()


def test_a_ring_past_the_memory_limit_fails_at_create_with_its_size():
    with pytest.raises(MemoryError, match=r"2748\d+ bytes of host memory"):
        warpring.Producer.create("r", slots=256, slot_bytes=1 << 30)


def test_ends_and_queues_leave_no_descriptors():
    def cycle():
        with warpring.Producer.create("r") as tx, warpring.Consumer.open("r") as rx:
            tx.send(b"x")
            with rx.borrow():
                queue = warpring.Queue()
                queue.put(1)
                assert queue.get() == 1
        return len(os.listdir("/proc/self/fd"))

    baseline = cycle()
    assert max(cycle() for _ in range(50)) <= baseline


@pytest.mark.parametrize(("ending", "error"), [("pass", warpring.Closed), ("tx.flush(); 1 / 0", warpring.PeerDied)])
def test_a_producer_that_goes_out_of_scope_delivers_and_says_how_it_went(peer, ending, error):
    child = peer(f"""
        import multiprocessing
        def work():
            tx = warpring.Producer.create("r")
            tx.send(b"1")
            {ending}
        multiprocessing.get_context("fork").Process(target=work).start()
    """)
    rx = warpring.Consumer.open("r", LONG)
    assert rx.recv(LONG) == b"1"
    with pytest.raises(error):
        rx.recv(LONG)
    child.finish()


def test_an_abort_in_a_handler_is_no_orderly_close(ring):
    tx, rx = ring(slots=2, slot_bytes=64)
    close_on_alarm(tx.abort)
    with pytest.raises(warpring.Closed):
        while True:
            tx.send(b"x")
    with pytest.raises(warpring.PeerDied):
        list(rx)


def test_polling_does_not_cut_a_message_larger_than_the_ring_short(ring):
    tx, rx = ring(slots=2, slot_bytes=1024)
    sender = threading.Thread(target=lambda: [tx.send(bytes([n]) * (1 << 20)) for n in (1, 2)])
    sender.start()
    target = bytearray(1 << 20)
    rx.peek()
    assert rx.recv(timeout=0) == b"\1" * (1 << 20)
    rx.peek()
    rx.recv_into(target, timeout=0)
    sender.join()
    assert set(target) == {2}


def test_recv_never_returns_part_of_a_message(ring, device):
    tx, rx = ring(device, slots=2, slot_bytes=1024)
    with pytest.raises(TimeoutError):
        tx.send(torch.ones(4096, device=device), timeout=0.05)
        tx.synchronize()
    with pytest.raises(warpring.PeerDied):
        rx.recv()


def test_a_handler_s_exception_at_any_point_leaves_both_ends_usable(ring, device):
    class Alarm(Exception):
        pass

    def ring_once(*_):
        if armed:
            armed.clear()
            raise Alarm

    def in_place():
        with tx.reserve(2, torch.int32) as slot:
            slot.fill_(1)
        with rx.borrow() as slot:
            slot.sum()

    def containers():
        tx.send(collections.OrderedDict(k=target.T, n=numpy.arange(4)[::2]))
        rx.recv_into({"k": target.T, "n": numpy.zeros(2, int)}) if interrupted % 2 else rx.recv()

    (tx, rx), armed, interrupted = ring(device, slots=8), [], 0
    target, before = torch.zeros(2, 2, device=device), signal.signal(signal.SIGALRM, ring_once)
    try:
        for step in range(1500):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, (1 + step % 150) * 1e-6)
                (in_place, containers)[step // 150 % 2]()
                armed.clear()
            except Alarm:
                interrupted += 1
            # On another thread, which a lock that this one had kept would stop.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(tx.send, step).result()
                while not isinstance(got := pool.submit(rx.recv).result(), int):
                    pass
            assert got == step
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert interrupted > 20


def test_threads_that_wait_on_one_end_take_turns(ring):
    tx, rx = ring()
    with ThreadPoolExecutor(2) as pool:
        counts = [pool.submit(lambda: len(list(rx))) for _ in range(2)]
        for _ in range(10):
            time.sleep(0.05)
            tx.send(b"x")
        tx.close()
        assert min(count.result() for count in counts) >= 2
