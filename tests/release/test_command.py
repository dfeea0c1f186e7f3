"""The released command's flags, exit statuses and JSON keys."""

import json
import subprocess
import sys
import types

import pytest

import warpring

NULL = types.NoneType
RING = dict(name=str, kind=str, pid=int, responsive=bool, memory=str, gpu=NULL, handles=NULL, slots=int, slot_bytes=int)
PEER = dict(role=str, seat=int | NULL, pid=int, state=str, driver=str | NULL, wait=NULL, mps=bool | NULL)
PEER |= dict(filled_slots=int | NULL, held_slots=int | NULL, waiting=bool, waiting_for=list)
LIMITS = "cores descriptors free_host_bytes slots slot_bytes ring_bytes name_bytes dimensions consumers clients"
GPU_CASES = "cpu-kernel kernel stream stream-graph in-place bandwidth host-to-gpu"


def command(line):
    return [sys.executable, "-m", "warpring", *line.split()]


def report(line):
    return json.loads(subprocess.check_output(command(f"{line} --json")))


def assert_has(value, form):
    """`value` has each key of `form` with that type, and may have more."""
    if isinstance(form, dict):
        assert form.keys() <= value.keys()
        for key in form:
            assert_has(value[key], form[key])
    elif isinstance(form, list):
        assert value
        for item in value:
            assert_has(item, form[0])
    else:
        assert isinstance(value, form)


@pytest.mark.parametrize("size", ["4096", "4k", "4KiB"])
def test_pingpong(size):
    found = report(f"pingpong --memory host --size {size} --rounds 3")
    assert_has(found, dict(p50_us=float, p99_us=float, p999_us=float))
    assert (found["memory"], found["size"], found["rounds"]) == ("host", 4096, 3)


def test_bench(tmp_path):
    rows = report(f"bench --case host --case all-reduce --svg {tmp_path}/chart.svg")
    assert_has(rows, [dict(case=str, bytes=int, us=float)])
    assert {row["case"] for row in rows} == {"host", "all-reduce"}
    assert "<svg" in (tmp_path / "chart.svg").read_text()


def test_ls_and_inspect():
    with (
        warpring.Producer.create("a", slots=4, slot_bytes=256) as tx,
        warpring.Consumer.open("a", 30) as rx,
        warpring.Producer.create("b", broadcast=True),
        warpring.Listener.bind("c"),
    ):
        tx.send(b"waiting")
        rows, ring = report("ls"), report("inspect a")
        rx.recv(30)
    assert [(row["name"], row["kind"]) for row in rows] == [("a", "ring"), ("b", "broadcast"), ("c", "listener")]
    assert_has(rows[:2], [RING])
    assert_has(ring, RING | dict(peers=[PEER]))
    assert (ring["memory"], ring["slots"], ring["slot_bytes"], ring["filled_slots"]) == ("host", 4, 256, 1)
    assert [(peer["role"], peer["state"]) for peer in ring["peers"]] == [("producer", "open"), ("consumer", "open")]


def test_doctor():
    found = report("doctor")
    assert_has(found, dict(gpus=list, path=str, advice=[str], limits=dict.fromkeys(LIMITS.split(), int)))
    assert_has(found["driver"], dict(cuda=object, problem=str))
    assert_has(found["mps"], dict(active=bool, installed=bool))
    assert_has(found["directory"], dict(path=str, problem=NULL))


def test_verify():
    found = report("verify --allow-host-only")
    path = dict(memory="host", producer="cpu", consumer="cpu", from_gpu=None, to_gpu=None, ok=True, error=None)
    assert (found["ok"], found["gpus"]) == (True, 0)
    assert path.items() <= found["paths"][0].items()


@pytest.mark.parametrize("flag", ["-o", "--output"])
def test_send_and_recv_with_files(tmp_path, flag):
    data = bytes(range(251)) * 40_000
    (tmp_path / "in").write_bytes(data)
    sender = subprocess.Popen(command(f"send r {tmp_path}/in --timeout 30 --memory host"))
    subprocess.check_call(command(f"recv r {flag} {tmp_path}/out --timeout 30 --memory auto"))
    assert (sender.wait(), (tmp_path / "out").read_bytes()) == (0, data)


def test_send_and_recv_with_pipes():
    receiver = subprocess.Popen(command("recv r"), stdout=subprocess.PIPE)
    subprocess.run(command("send r"), input=b"piped", check=True)
    assert (receiver.communicate()[0], receiver.returncode) == (b"piped", 0)


@pytest.mark.parametrize(
    "line",
    [
        "pingpong --memory gpu --handles vmm --devices 0,1",
        "pingpong --memory gpu --handles ipc --mps",
        "send r --memory gpu",
        "recv r --memory gpu",
        "bench --case stream --blocks 4 --mps",
        *(f"bench --case {case}" for case in GPU_CASES.split()),
        "verify",
    ],
)
def test_a_flag_that_needs_a_gpu_is_understood(line):
    """With no GPU it is a failure, 1, and not bad usage, 2."""
    statuses = [subprocess.call(command(line + more), stdin=subprocess.DEVNULL) for more in ["", " --no-such-flag"]]
    assert statuses == [1, 2]
