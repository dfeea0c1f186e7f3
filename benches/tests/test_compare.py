"""`benches/compare`, run on shell scripts that print what the real programs print."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHES = Path(__file__).resolve().parents[1]

FLOOR = """printf '%s : ' "$*"
case $1 in
  spin) echo '0.500 us/round trip, ok' ;;
  launches) echo 'eager 8.00, graph 2.85 us/round trip' ;;
  stream) echo 'eager 290.00, graph 287.00 us/round trip' ;;
  hostwait) echo '17.00 us/round trip' ;;
esac"""
REDUCE_FLOOR = """echo "floor one-shot $1 ranks 16384 B: 2.00 us, ok
floor two-shot $1 ranks 16384 B: 3.00 us, ok
floor flashinfer $1 ranks 16384 B: 2.50 us, ok
floor flashinfer-fused $1 ranks 16384 B: 5.00 us, ok
floor one-shot $1 ranks 2097152 B: 9.00 us, ok
floor two-shot $1 ranks 2097152 B: 8.00 us, ok
floor shared $1 ranks 134217728 B: 1199.00 us, ok"
"""
COLLECTIVES = [
    ("warpring", 2, "all_reduce", 16 << 10, 2.5),
    ("warpring", 8, "all_reduce", 2 << 20, 12.0),
    ("warpring", 2, "all_reduce_rms_norm", 16 << 10, 4.0),
    ("warpring", 8, "broadcast", 128 << 20, 400.0),
    ("warpring", 4, "all_reduce pooled", 128 << 20, 2398.0),
    ("nccl", 2, "all_reduce", 16 << 10, 6.0),
    ("nccl", 8, "broadcast", 128 << 20, 200.0),
    ("symm", 2, "all_reduce one-shot", 16 << 10, 5.0),
    ("symm", 2, "all_reduce two-shot", 16 << 10, 6.0),
]


class Machine:
    """A GPU bundle with no compiler, whose programs the test writes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        shutil.copytree(BENCHES, root / "benches", ignore=shutil.ignore_patterns("target", "__pycache__"))
        (root / "compare").symlink_to("benches/compare")
        self.shell("bin/nvidia-cuda-mps-control", f'echo "$1$(cat)" >> {root}/mps.log')
        self.shell("programs/floor", FLOOR)
        self.shell("programs/reduce_floor", REDUCE_FLOOR)
        (root / "programs/libnccl.so.2").write_text("NCCL_MULTI_RANK_GPU_ENABLE")

    def shell(self, name: str, text: str) -> None:
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def bench(self, name: str, *rows: tuple[str, int, float]) -> None:
        self.shell(name, f"echo '{json.dumps([dict(case=case, bytes=size, us=us) for case, size, us in rows])}'")

    def python(self, name: str, text: str) -> None:
        (self.root / "benches" / name).write_text(f"import json, os, sys\n{text}\n")

    def collectives(self, wrong: str = "") -> None:
        keys = ("peer", "ranks", "op", "bytes", "graph")
        rows = [dict(zip(keys, row, strict=True), ok=row[2] != wrong) for row in COLLECTIVES]
        write = "print(json.dumps(row), file=open(sys.argv[1], 'a'))"
        checks = "assert ('nccl' in sys.argv) == ('LD_PRELOAD' in os.environ) and os.environ['CUDA_MPS_PIPE_DIRECTORY']"
        self.python("collectives.py", f"{checks}\nfor row in {rows}:\n  if row['peer'] in sys.argv: {write}")

    def compare(self, line: str, status: int = 0) -> tuple[list[str], str]:
        """Its lines with single spaces, and its notes."""
        environment = {"PATH": f"{self.root}/bin:/usr/bin:/bin", "NVCC": "missing-nvcc"}
        command = [sys.executable, "compare", "programs", *line.split()]
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return [" ".join(line.split()) for line in done.stdout.splitlines()], done.stderr


@pytest.fixture
def machine(tmp_path: Path) -> Machine:
    return Machine(tmp_path)


def test_a_case_stands_beside_each_reference_under_one_daemon(machine: Machine) -> None:
    machine.bench("warpring", ("kernel", 8, 0.8))
    machine.shell("programs/nvshmem_peer", "echo 'nvshmem put with signal: 2.000 us/round trip'")
    assert machine.compare("--case kernel")[0][2:] == [
        "mps kernel 8 B 0.800 / 0.500 floor spin procs packet 100000 = 1.600 (1.60-1.60) <= 1.5 MISSED",
        "mps kernel 8 B 0.800 / 2.000 nvshmem_peer 100000 = 0.400 (0.40-0.40)",
    ]
    assert (machine.root / "mps.log").read_text().split() == ["-d", "quit"]


def test_collectives_meet_their_bars_at_the_worst_size_and_rank_count(machine: Machine) -> None:
    machine.collectives()
    lines, _ = machine.compare("--part collectives")
    assert "| Floor, staged | 4 | 2.00 | | | 8.00 | | |" in lines
    assert "| Floor, shared buffers | 8 | | | | | | 1,199 |" in lines
    assert "| NCCL over warpring, `broadcast` | 8 | | | | | | 0.50 |" in lines
    assert [line.split(" | ", 1)[1] for line in lines[-7:]] == [
        "1.25 to 1.50 | all_reduce, 8 ranks, 2 MiB | <= 1.35 MISSED |",
        "1.00 to 1.00 | all_reduce, 2 ranks, 16 KiB | <= 1.15 holds |",
        "0.80 to 0.80 | all_reduce_rms_norm, 2 ranks, 16 KiB | <= 1 holds |",
        "2.40 to 2.40 | all_reduce, 2 ranks, 16 KiB | >= 1.25 holds |",
        "0.50 to 0.50 | broadcast, 8 ranks, 128 MiB | >= 1.1 MISSED |",
        "0.50 to 0.50 | all_reduce, 2 ranks, 16 KiB | <= 1.1 holds |",
        "2.00 to 2.00 | all_reduce pooled, 4 ranks, 128 MiB | <= 1.3 MISSED |",
    ]


def test_the_backend_s_calls_and_jobs_stand_beside_nccl_s(machine: Machine) -> None:
    calls = [("gather", 8.0), ("all_reduce, functional", 0.95)]
    row = "dict(peer=peer, op=op, ranks=2, bytes=1024, us=us if peer == 'nccl' else 1, ok=True)"
    machine.python("breadth.py", f"[print(json.dumps({row})) for peer in sys.argv[1:] for op, us in {calls}]")
    jobs = "[('pipeline', 2000 + 100 * (peer == 'nccl'), 1), ('ddp', 1000, 1 + (peer == 'nccl'))]"
    row = "dict(peer=peer, job=job, us=us, loss=loss)"
    machine.python("jobs.py", f"[print(json.dumps({row})) for peer in sys.argv[1:] for job, us, loss in {jobs}]")
    lines, notes = machine.compare("--part backend", status=1)
    assert "| all_reduce, functional | 2 | 1 KiB | 1.00 | 0.95 | 0.95 | >= 0.9 holds |" in lines
    assert "| The geometric mean of 2 | | | | | 2.76 | >= 2 holds |" in lines
    assert lines[-2:] == ["| pipeline | 2.00 | 2.10 | 1.05 | >= 1.1 MISSED |", "| ddp | 1.00 | | | |"]
    assert "the losses of ddp differ" in notes


def test_what_is_missing_is_named_and_the_rest_still_runs(machine: Machine) -> None:
    machine.collectives()
    (machine.root / "programs/reduce_floor").unlink()
    (machine.root / "programs/libnccl.so.2").write_text("an old release")
    lines, notes = machine.compare("--part collectives --ranks 2")
    assert "Left out reduce_floor: there is no missing-nvcc" in notes and "refuses two ranks on one GPU" in notes
    assert "| warpring | 2 | 2.50 | | | | | |" in lines
    assert sum("not measured" in line for line in lines) == 6


def test_a_wrong_result_fails_the_run_and_gives_no_figure(machine: Machine) -> None:
    machine.collectives(wrong="broadcast")
    machine.shell("programs/reduce_floor", REDUCE_FLOOR.replace("2.00 us, ok", "2.00 us, WRONG DATA"))
    lines, notes = machine.compare("--part collectives --ranks 8", status=1)
    assert "WRONG DATA" in notes and '"ok": false' in notes
    assert "| Floor, staged | 8 | 3.00 | | | 8.00 | | |" in lines
    assert not any("broadcast" in line for line in lines)


def test_a_program_that_hangs_is_killed_with_its_children_and_not_run_again(machine: Machine) -> None:
    machine.bench("warpring", ("kernel", 8, 0.6))
    machine.shell("programs/nvshmem_peer", "sleep 600 & wait")
    lines, notes = machine.compare("--case kernel --timeout 3 --log log", status=1)
    assert "was killed after 3 s" in notes and lines[-1].endswith("<= 1.5 holds")
    assert (machine.root / "log").read_text().count("nvshmem_peer") == 1


def test_nothing_is_measured_time_sliced_in_the_name_of_mps(machine: Machine) -> None:
    machine.shell("bin/nvidia-cuda-mps-control", "exit 1")
    lines, notes = machine.compare("--part collectives", status=1)
    assert "the MPS daemon did not start" in notes and lines == ["", "## collectives"]


def test_handovers_have_each_mode_s_floor(machine: Machine) -> None:
    times = {"recv_into": 16, "recv": 34, "weights send": 6000, "weights floor": 2000}
    machine.python(
        "handover.py",
        f"for case, us in {times}.items():\n"
        "  print(json.dumps(dict(case=case, us=us * (1 if 'CUDA_MPS_PIPE_DIRECTORY' in os.environ else 20), ok=True)))",
    )
    assert machine.compare("--case trips --case weights")[0][-3:] == [
        "| 4 KiB round trip with `recv_into`, µs | 320 | 290 | 1.10 | 16.0 | 8.00 | 2.00 |",
        "| The same with `recv`, µs | 680 | 17.0 | 40.0 | 34.0 | 17.0 | 2.00 |",
        "| 2.5 GB of weights, ms | 120 | 40.0 | 3.00 | 6.00 | 2.00 | 3.00 |",
    ]


def test_tensors_stand_beside_the_faster_peer(machine: Machine) -> None:
    outputs = {
        "cuda": "recv_into 4096 B: 35.0 us a round trip\nrecv 4096 B: 217.0 us a round trip",
        "pool": "pool 4096 B: 120.0 us/round trip, ok",
        "symm": "symm 4096 B: 50.0 us/round trip, ok",
    }
    machine.python("round_trips.py", f"print({outputs}[sys.argv[1]])")
    lines, _ = machine.compare("--part tensors --mode mps")
    assert lines[-1] == "| mps, 4 KiB | 35.0 | 50.0 `symm` | 0.70 | <= 0.75 holds | 217 |"


def test_queues_stand_beside_the_stock_ones_and_the_floor(machine: Machine) -> None:
    rows = {
        "trip": ("trip", {"warpring": 10, "stock": 1000}),
        "loader": ("loader 1.2", {"warpring": 60, "stock": 20, "floor": 80}),
    }
    machine.python(
        "queues.py",
        f"import json\ncase, values = {rows}[sys.argv[1]]\n"
        "for who, value in values.items(): print(json.dumps(dict(case=case, who=who, value=value)))",
    )
    assert machine.compare("--case queue-trip --case queue-loader")[0][-2:] == [
        "| A 4 KiB CPU tensor there and back, µs | 10.0 | 1,000 | 100 | | |",
        "| Batches of 1.2 MB a second | 60.0 | 20.0 | 3.00 | 80.0 | 0.75 |",
    ]


def test_python_s_kernels_stand_beside_rust_s(machine: Machine) -> None:
    machine.bench("warpring", ("kernel", 8, 0.5), ("kernel", 4096, 7))
    machine.python("python_kernels.py", """print('{"case": "triton", "who": "warpring", "value": 1.5}')""")
    assert machine.compare("--case python-kernels")[0][-1:] == [
        "| 8 B there and back between Triton kernels, µs; beside Rust | 1.50 | 0.50 | 3.00 |"
    ]


def test_a_regression_is_measured_against_the_baseline(machine: Machine) -> None:
    machine.bench("warpring", ("all-reduce", 4096, 110))
    machine.bench("before", ("all-reduce", 4096, 100))
    lines, _ = machine.compare("--part regression --baseline ./before")
    assert lines[-2:] == [f"| {mode}, 4 KiB | 110 | 100 | 1.10 | <= 1.05 MISSED |" for mode in ("cpu", "time-sliced")]
    assert "needs --baseline" in machine.compare("--part regression", status=2)[1]


def test_a_report_is_passed_on(machine: Machine) -> None:
    machine.shell("scaling", "echo 'broadcast to 1: 235 ns a message'")
    assert machine.compare("--case scaling")[0][-2:] == ["scaling:", "broadcast to 1: 235 ns a message"]
