"""Seeing inside a job: `ls`, `inspect` and `top`, and what errors and warnings say of a rank that is late."""

import glob
import json
import os
import pathlib
import random
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from conftest import eventually

import warpring

HANGS = pathlib.Path(__file__).parents[2] / "benches/hangs.py"
HOSTILE = 'a\x1b[2J"\\\n<b>\u202e'
TORCH = """
import datetime, torch, torch.distributed as dist, warpring.torch
limit = datetime.timedelta(seconds=float(os.environ.get("LIMIT", 60)))
dist.init_process_group("warpring", "file://" + os.environ["WARPRING_DIR"] + "/store", rank=rank, world_size=size)
x = torch.ones(8, device=device)
def new_group(ranks, description, timeout=None):
    group = dist.new_group(ranks, group_desc=description)
    if rank in ranks:
        dist.all_reduce(x.clone(), group=group)
        x.sum().item()
        group.set_timeout(timeout or datetime.timedelta(seconds=60))
    return group
"""
PLAIN = """
import numpy
x = numpy.ones(8, "float32")
g = warpring.Group.join("g", rank, size)
"""


def command(*arguments, status=0, **environment):
    line = [sys.executable, "-m", "warpring", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, env={**os.environ, **environment}, timeout=60)
    assert done.returncode == status, done.stderr
    return done


def inspect(*arguments):
    return json.loads(command("inspect", "--json", *arguments).stdout)


def verdict_with(words):
    found = []
    eventually(lambda: found.append(inspect()) or words in found[-1]["verdict"])
    return found[-1]


@pytest.fixture
def job(peer):
    """Starts ranks that have `rank`, `size` and `device`, and that wait for a line of input at their end."""

    def start(size, prelude, code, device="cpu", **environment):
        source = f"{prelude}\n{textwrap.dedent(code)}\nsys.stdin.readline()"
        head = "rank, size, device = {}, {}, {!r}\n".format
        ranks = [peer(head(rank, size, device) + source, **environment) for rank in range(size)]
        return ranks, [rank.process.pid for rank in ranks]

    return start


@pytest.mark.parametrize(("ranks", "meshes"), [(4, 2), (6, 3)])
def test_each_kind_of_hang_is_put_down_to_its_rank(device, ranks, meshes):
    options = f"--ranks={ranks}", f"--meshes={meshes}", "--hangs=8", "--kernel=8"
    done = subprocess.run([sys.executable, HANGS, device[:4], *options], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and json.loads(done.stdout)["named"] == 8, done.stderr


def test_a_chain_is_followed_through_ranks_that_are_all_stopped(job):
    code = """
        other = warpring.Group.join("other", rank - 1, 2) if rank else None
        g.barrier(), g.all_reduce(x)
        (g.all_reduce(x) if rank == 0 else other.barrier() if rank == 1 else None)
    """
    _, pids = job(3, PLAIN, code)
    eventually(lambda: count_waits() == 2)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    found = verdict_with("it is stopped")
    first, second, third = found["groups"][0]["ranks"]
    assert found["culprits"] == [pids[2]] and [group["name"] for group in found["groups"]] == ["g", "other"]
    assert (first["pid"], first["begun"], first["finished"], first["waiting_for"]) == (pids[0], 3, 2, pids[1:])
    assert first["call"] == "all_reduce (sum) of 8 f32" and first["waiting_s"] >= 0.2
    assert (third["begun"], third["waiting_s"], third["waiting_for"]) == (2, 0, [])
    assert min(second["kept_waiting_s"], third["kept_waiting_s"]) >= first["waiting_s"]
    assert command("inspect").stdout.splitlines()[-1].startswith(f"Pid {pids[2]} holds the job up: it is stopped")
    alone = inspect("other")
    assert (len(alone["groups"]), alone["culprits"]) == (1, [pids[2]])
    rows = json.loads(command("ls", "--json").stdout)
    assert [(row["kind"], row["size"], row["responsive"]) for row in rows] == [("group", 3, False), ("group", 2, False)]


def count_waits():
    return sum(rank["waiting_s"] > 0.2 for group in inspect()["groups"] for rank in group["ranks"])


def test_groups_go_from_the_list_with_their_ranks_and_keep_to_their_folder(tmp_path):
    assert command("inspect").stdout == "There are no groups.\n"
    with warpring.Group.join("alone", 0, 1):
        assert command("ls").stdout == f"group `alone`: 1 rank on the CPU; pid {os.getpid()}\n"
        assert command("ls", WARPRING_DIR=str(tmp_path / "elsewhere")).stdout == ""
        assert "`alone`" in command("ls", WARPRING_DIR="").stdout
    assert "no live ring or group is named `alone`" in command("inspect", "alone", status=1).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_s_groups_stay_hidden(peer):
    name = f"theirs-{os.getpid()}"
    other = peer(f"os.setuid(65534); g = warpring.Group.join('/tmp/{name}', 0, 1); print(); input()")
    other.hear()
    assert glob.glob(f"/proc/{other.process.pid}/fd/*") and name not in command("ls", WARPRING_DIR="").stdout


def test_a_rank_that_has_not_joined_is_named(job, peer):
    for rank in (0, 1):
        peer(f"warpring.Group.join('g', {rank}, 3)")
    assert verdict_with("Rank 2 holds the job up: it has not joined, while rank 0")["culprits"] == []


@pytest.mark.parametrize(
    ("prelude", "call", "words"),
    [
        (PLAIN, "g.recv(1)", "recv from rank 1"),
        (PLAIN, "g.send_recv(receives=[(x, 1)])", "recv of 32 bytes from rank 1"),
        (TORCH, "dist.recv(x, 1, tag=-7)", "recv of 32 bytes from rank 1 with tag -7"),
        (TORCH, "dist.barrier()", "barrier"),
    ],
    ids=["channel", "batch", "tagged", "barrier"],
)
def test_waits_outside_the_collectives_are_followed_too(job, prelude, call, words):
    _, pids = job(2, prelude, f"{call} if rank == 0 else None")
    assert verdict_with(f"{words}, in group")["culprits"] == [pids[1]]


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["channel", "captured", "joining"])
def test_waits_of_a_gpu_outside_the_collectives_are_followed_too(job, how):
    codes = {
        "channel": """
            g = warpring.Group.join("g", rank, size, device=device)
            g.send(x, 0) if rank else g.recv_into(x, 1)
            None if rank else g.recv_into(x, 1)
        """,
        "captured": """
            move = lambda: dist.send(x, 0) if rank else dist.recv(x, 1)
            move()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                move()
            None if rank else graph.replay()
        """,
        "joining": "dist.all_reduce(x) if rank == 0 else None",
    }
    _, pids = job(2, TORCH, codes[how], "cuda:0")
    assert verdict_with("has not joined" if how == "joining" else "recv from rank 1")["culprits"] == [pids[1]]


@pytest.mark.parametrize(
    ("call", "words"),
    [("dist.all_reduce(x)", "all_reduce of 32 bytes between machines"), ("dist.recv(x, 1)", "from global rank 1")],
)
def test_a_wait_for_another_machine_says_so(job, call, words):
    _, pids = job(2, f"os.environ['WARPRING_MACHINE'] = str(rank)\n{TORCH}", f"{call} if rank == 0 else None")
    found = verdict_with(words)
    assert f"(pid {pids[0]}) has waited" in found["verdict"] and "for another machine" in found["verdict"]
    assert found["culprits"] == []


def test_a_timeout_names_the_group_the_call_every_late_rank_and_the_end_of_the_chain(job, device):
    code = """
        first, second = new_group([0, 1, 2], "tensor", limit), new_group([1, 2, 3], "data")
        dist.barrier()
        try:
            None if rank == 3 else dist.all_reduce(x, group=second if rank else first)
            x.sum().item()
        except TimeoutError as error:
            print(error)
    """
    ranks, pids = job(4, TORCH, code, device, LIMIT="3")
    pattern = r"group `tensor` \(torch-.*\): timed out after 3s in rank 0's call 2, all_reduce \(sum\) of 8 f32, "
    pattern += rf"waiting for rank 1 and rank 2; rank 3 \(pid {pids[3]}\) holds the job up: it has not made the call"
    assert re.search(pattern, error := ranks[0].hear()) and "in group `data`" in error, error


def test_a_mismatch_shows_the_last_calls_of_both_sides(job, device):
    code = """
        dist.all_reduce(x), dist.broadcast(x, 0), dist.barrier()
        print(dist.group.WORLD._get_sequence_number_for_group())
        try:
            dist.all_reduce(x[: 4 + rank])
            x.sum().item()
        except warpring.Mismatch as error:
            print(str(error).replace("\\n", "|"))
    """
    for rank in job(2, TORCH, code, device)[0]:
        number, (head, *sides) = rank.hear(), rank.hear().split("|")
        assert number == "3" and re.search(r"`default_pg`.*as call [34]\. Their last calls were:$", head)
        for side, count in zip(sorted(sides), (4, 5), strict=True):
            assert re.search(rf"2: broadcast of 8 \w+ with root 0; .*all_reduce \(sum\) of {count} f32$", side), side


@pytest.mark.skipif(not hasattr(warpring._native.NativeGroup, "rehearse_holding"), reason="needs a debug build")
def test_a_long_wait_logs_one_warning_while_the_main_thread_is_still_in_it(job):
    code = "time.sleep(0.5) if rank == 0 else input(); g.barrier()"
    ranks, pids = job(2, PLAIN, code, WARPRING_TEST_WARN_MS="700")
    warning = ranks[0].process.stderr.readline()
    assert "for rank 1 in call 1, barrier, in group `g`" in warning and f"(pid {pids[1]}) holds the job up" in warning
    eventually(lambda: inspect()["groups"][0]["ranks"][0]["waiting_s"] > 2)
    print(file=ranks[1].process.stdin, flush=True)
    assert ranks[0].finish() == ""


@pytest.mark.parametrize(
    "call", ["g.barrier()", "threading.Thread(target=g.barrier).start(); threading.Event().wait()"]
)
def test_ctrl_c_says_who_was_waited_for_and_still_interrupts(job, call):
    code = f"""
        import signal, threading
        try:
            if rank == 0: {call}
        except KeyboardInterrupt:
            time.sleep(1)
            os._exit(3)
    """
    ranks, pids = job(2, f"import signal; signal.signal(2, signal.default_int_handler)\n{PLAIN}", code)
    eventually(lambda: any(rank["waiting_s"] > 0.6 for group in inspect()["groups"] for rank in group["ranks"]))
    os.kill(pids[0], signal.SIGINT)
    assert ranks[0].finish(3).count(f"rank 1 (pid {pids[1]}) holds the job up") == 1


def test_top_has_rates_and_the_slow_rank(job):
    _, pids = job(3, PLAIN, "while True: time.sleep(0.02 * (rank == 1)); g.all_reduce(x)")
    eventually(lambda: any(rank["begun"] for group in inspect()["groups"] for rank in group["ranks"]))
    first, slow, _ = json.loads(command("top", "--count=1", "--json").stdout)["groups"][0]["ranks"]
    assert 0 < first["calls_per_s"] < 60 and first["bytes_per_s"] == pytest.approx(32 * first["calls_per_s"], abs=64)
    assert first["waits_most_for"] == pids[1] and first["waiting_share"] > slow["waiting_share"]
    assert slow["waited_for_share"] > first["waited_for_share"]
    assert f"(pid {pids[1]}) has kept the others waiting most" in command("top", "--count=1").stdout
    assert "at least 0.1" in command("top", "--interval=0", status=1).stderr


def test_a_trace_has_the_last_calls_and_text_stays_text(job, device, tmp_path):
    code = f"""
        group = new_group([0, 1], {HOSTILE!r})
        for _ in range(2100 if device == "cpu" else 20):
            dist.all_reduce(x.zero_(), group=group)
        dist.send(x, 0, group=group) if rank else dist.recv(x, 1, group=group)
        None if rank else dist.broadcast(x, 1, group=group)
    """
    _, pids = job(2, TORCH, code, device)
    assert HOSTILE in [group["description"] for group in verdict_with("broadcast")["groups"]]
    shown = command("inspect", HOSTILE, f"--trace={tmp_path}/trace.json").stdout
    for text in (shown, command("ls").stdout, command("top", "--count=1", "--interval=0.1").stdout):
        assert r'a\u{1b}[2J"\\n<b>\u{202e}' in text and not set(text) & set("\x1b\u202e")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == pids[0]]
    numbers = [
        event["args"]["call"] for event in slices if event["name"].startswith("all_reduce") and "call" in event["args"]
    ]
    assert numbers == (list(range(55, 2102)) if device == "cpu" else list(range(1, 22)))
    (received,), (waiting,) = ([it for it in slices if it["name"].startswith(start)] for start in ("recv of", "waits"))
    last = max(event["ts"] for event in slices if event["name"].startswith("all_reduce"))
    assert abs(last - received["ts"]) < 1e6 and "rank 1 in call" in waiting["name"] and waiting["dur"] >= 2e5
    assert "cannot write" in command("inspect", f"--trace={tmp_path}/no/such", status=1).stderr


def test_a_long_trace_is_not_gathered_in_memory(job, tmp_path):
    code = """
        groups = [warpring.Group.join(f"g{index}", rank, size) for index in range(25)]
        print(len([group.all_reduce(x.fill(0) or x) for group in groups for _ in range(2048)]))
    """
    [rank.hear() for rank in job(2, PLAIN, code)[0]]
    tell_peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    line = [sys.executable, "-c", f"{tell_peak}; import runpy; runpy.run_module('warpring', run_name='__main__')"]
    done = subprocess.run([*line, "inspect", f"--trace={tmp_path}/trace.json"], capture_output=True, text=True)
    assert (tmp_path / "trace.json").read_text().count('"all_reduce') == 2 * 25 * 2048
    assert int(re.search(r"VmHWM:\s*(\d+) kB", done.stdout)[1]) < 150 << 10


@pytest.mark.gpu
def test_replayed_calls_are_counted_and_logged(job):
    code = """
        dist.all_reduce(x.zero_())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(50):
                dist.all_reduce(x)
        for _ in range(6 + (rank == 0)):
            graph.replay()
    """
    _, pids = job(2, TORCH, code, "cuda:0")
    found = verdict_with("call 302, all_reduce (sum) of 8 f32")
    counts = [(rank["begun"], rank["finished"]) for rank in found["groups"][1]["ranks"]]
    assert found["culprits"] == [pids[1]] and counts == [(302, 301), (301, 301)]


def test_a_log_full_of_nonsense_gives_a_message_and_harms_no_rank(job, tmp_path):
    code = "print(); [g.all_reduce(x.fill(1) or x) or print(x[0]) for _ in iter(input, 'end')]"
    ranks, pids = job(2, PLAIN, code)
    [rank.hear() for rank in ranks]
    path = next(fd for fd in glob.glob(f"/proc/{pids[0]}/fd/*") if "warpring-log" in os.readlink(fd))
    size, choose = os.stat(path).st_size, random.Random(0)
    words = [0, 1, 2, 3, 7, 255, 2**32, 2**63, 2**64 - 1]

    def spoil(start, is_subtle):
        data = b"".join(choose.choice(words).to_bytes(8, "little") for _ in range(size // 8)) if is_subtle else None
        with open(path, "r+b") as log:
            log.seek(start)
            log.write((data or choose.randbytes(size))[start:])
        for rank in ranks:
            print(file=rank.process.stdin, flush=True)
        assert [rank.hear() for rank in ranks] == ["2.0", "2.0"]
        command("top", "--count=1", "--interval=0.1")
        return command("inspect", f"--trace={tmp_path}/trace.json")

    # These spare the words that say whose log it is.
    for round in range(12):
        assert spoil(64, round % 2).stdout.endswith(".\n")
    assert "says that it is of rank" in spoil(8, False).stderr
    assert f"pid {pids[0]} has a log that cannot be read: something has overwritten it" in spoil(0, False).stderr
