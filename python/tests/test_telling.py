"""How each kind of thread hears of a held stream, in each Python of WARPRING_TEST_PYTHONS. It needs no GPU."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import warpring

pytestmark = pytest.mark.skipif(
    not hasattr(warpring._native.NativeGroup, "rehearse_holding"), reason="needs a debug build of the native module"
)
PYTHONS = os.environ.get("WARPRING_TEST_PYTHONS", sys.executable).split()
SCENE = """
import ctypes, os, sys, threading, time, warpring
if not os.fork():
    group = warpring.Group.join("g", 1, 2, 60)
    group.barrier()
    os._exit(0)
group = warpring.Group.join("g", 0, 2, 60)
words = ctypes.c_void_p(group._native.rehearse_holding())
group.barrier()
os.wait()
driver, driver_with_lock = ctypes.CDLL(sys.argv[1]), ctypes.PyDLL(sys.argv[1])
driver.fail(words)
used = []

def read(library=driver, sleeps=0):
    try:
        library.synchronize(words, sleeps)
        used.append("a spoiled value")
    except warpring.PeerDied as error:
        assert type(error) is warpring.PeerDied and "rank 1 died" in str(error), repr(error)
        used.append("told")

def call():
    try:
        group.barrier()
    except warpring.PeerDied:
        used.append("raised")

def beside(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.fake"
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run([shutil.which("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def play(driver):
    def run(code, python=sys.executable):
        command = [python, "-c", SCENE + textwrap.dedent(code) + "\nprint(*used)", driver]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    return run


def heard(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("way", ["driver, 0", "driver, 1", "driver_with_lock, 0", "driver_with_lock, 1"])
def test_a_blocked_main_thread_raises_before_it_goes_on_and_only_once(play, python, way):
    assert heard(play(f"read({way}); time.sleep(0.2); call()", python)) == ["told", "raised"]


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("main", ["while True: time.sleep(0.01)", "driver_with_lock.synchronize(words, 0)"])
def test_a_blocked_worker_is_told_and_so_is_the_main_thread(play, python, main):
    code = f"""
        worker = beside(read)
        time.sleep(0.01)
        try:
            {main}
        except warpring.PeerDied:
            worker.join()
            used.append("main")
    """
    assert heard(play(code, python)) == ["told", "main"]


@pytest.mark.parametrize("busy", ["time.sleep(1)", "threading.Event().wait(1)", "sum(range(50_000_000))"])
def test_a_thread_that_is_not_waiting_for_the_gpu_is_left_to_its_next_call(play, busy):
    code = f"""
        {busy}
        assert driver.is_held(words)
        call()
        assert not driver.is_held(words)
        time.sleep(0.2)
    """
    assert heard(play(code)) == ["raised"]


@pytest.mark.parametrize("python", PYTHONS)
def test_a_call_that_raises_first_tells_the_threads_that_are_blocked(play, python):
    code = """
        caller = threading.Timer(0.03, call)
        caller.start()
        read()
        caller.join()
    """
    assert sorted(heard(play(code, python))) == ["raised", "told"]


def test_a_main_thread_that_never_asks_is_told_at_the_deadline(play):
    code = """
        try:
            while True:
                time.sleep(0.05)
        except warpring.PeerDied:
            used.append("told")
        assert not driver.is_held(words)
    """
    assert heard(play(code)) == ["told"]


def test_the_process_ends_with_the_cause_if_no_thread_can_be_told(play):
    done = play("beside(read, driver_with_lock).join()")
    assert (done.returncode, done.stdout) == (1, "")
    assert "ending the process" in done.stderr and "rank 1 died" in done.stderr
