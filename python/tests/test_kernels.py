"""Ends for kernels written with CuPy, as a PyTorch extension, or in Triton."""

import gc
import os
import pathlib
import subprocess
import sysconfig

import pytest
import torch
import triton
import triton.language as tl
from conftest import LONG, SHORT
from torch.utils import cpp_extension

import warpring
import warpring.triton as wt

SOURCE = """
#include <warpring.cuh>

extern "C" __global__ void send(warpring::RingConfig ring, const int* from, int count) {
  warpring::Producer<warpring::Block>(ring).send(from, count * sizeof(int));
}

extern "C" __global__ void recv(warpring::RingConfig ring, int* to, int count) {
  warpring::Consumer<warpring::Block>(ring).recv(to, count * sizeof(int));
}
"""
BINDING = "#include <warpring/pybind.h>\nvoid launch(warpring::RingConfig ring, long from, int count);\n"
SMALL = {"slots": 8, "slot_bytes": 1024}


def ramp(length, start=0):
    return torch.arange(start, start + length, dtype=torch.int32, device="cuda")


@pytest.fixture(autouse=True)
def end_leftovers():
    yield
    for end in list(warpring._kernel_ends._open):
        end.abort() if isinstance(end, warpring.KernelProducer) else end.close()


@pytest.fixture(scope="module")
def launch():
    cupy = pytest.importorskip("cupy")
    module = cupy.RawModule(code=SOURCE, options=("-std=c++17", f"-I{warpring.get_include()}"))
    kernels = {name: module.get_function(name) for name in ("send", "recv")}
    return lambda name, config, values: kernels[name](
        (1,), (64,), (config, cupy.uint64(values.data_ptr()), cupy.int32(len(values)))
    )


@triton.jit
def send_rows(ring, rows, nbytes, width: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, width)
    position = wt.load_cursor(ring) + row
    ok, slot = wt.wait_for_credit(ring, position, tl.int32)
    if ok:
        tl.store(slot + columns, tl.load(rows + row * width + columns))
        wt.publish_slot(ring, position, nbytes, row + 100)
    wt.advance_cursor(ring, tl.num_programs(0))


@triton.jit
def recv_rows(ring, rows, facts, count, width: tl.constexpr):
    first, columns = wt.load_cursor(ring), tl.arange(0, width)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        ok, slot, nbytes, tag = wt.wait_for_slot(ring, first + row, tl.int32)
        if ok:
            tl.store(rows + row * width + columns, tl.load(slot + columns, columns * 4 < nbytes, 0))
            tl.store(facts + row, tl.where(wt.release_slot(ring, first + row), nbytes * 1000 + tag, -1))
    wt.advance_cursor(ring, count)


@triton.jit
def double_words(back, out, count):
    received, sent = wt.load_cursor(back), wt.load_cursor(out)
    for done in range(count):
        ok, word = wt.recv_word(back, received + done)
        if ok:
            wt.send_word(out, sent + done, word * 2)
    wt.advance_cursor(back, count)
    wt.advance_cursor(out, count)


def compile_for(kernel, architecture, **constants):
    kinds = {"ring": ("i64",) * 10, "back": ("i64",) * 10, "out": ("i64",) * 10, "rows": "*i32", "facts": "*i64"}
    signature = {name: "constexpr" if name in constants else kinds.get(name, "i32") for name in kernel.arg_names}
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_triton_step_compiles_with_its_ordering_and_no_shared_memory(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel, constants in (send_rows, {"width": 1024}), (recv_rows, {"width": 1024}), (double_words, {}):
        ptx = compile_for(kernel, architecture, **constants).asm["ptx"]
        assert "st.release.sys" in ptx and "ld.acquire.sys" in ptx
        assert (
            "// operand" not in ptx
            and "// result" not in ptx
            and ".shared ." not in ptx.replace(".extern .shared .", "")
        )


def test_the_header_and_its_binding_compile_from_the_package(tmp_path):
    folders = [warpring.get_include(), *cpp_extension.include_paths(), sysconfig.get_path("include")]
    if not pathlib.Path(folders[-1], "Python.h").exists():
        pytest.skip("needs Python's headers")
    source = BINDING + 'PYBIND11_MODULE(example, module) { module.def("launch", launch); }'
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-", *(f"-I{folder}" for folder in folders)]
    subprocess.run(command, input=source, text=True, check=True)


def test_a_refusal_leaves_the_end_usable(ring):
    tx, rx = ring()
    with pytest.raises(ValueError, match="not on 'cpu'"):
        tx.for_kernels("cpu")
    with pytest.raises(warpring.Error, match="GPU|CUDA"):
        rx.for_kernels("cuda:99")
    with pytest.raises(TypeError, match="for_kernels"):
        wt.config_of(tx)
    tx.send(b"still")
    assert rx.recv() == b"still"


@pytest.mark.gpu
def test_cupy_kernels_go_on_where_streams_or_the_cpu_left_off(ring, device, launch):
    tx, rx = ring(device, **SMALL)
    for step in range(3):
        with pytest.raises(TimeoutError):
            rx.peek(0)
        tx.send(step)
        assert rx.recv() == step
    with tx.for_kernels() as sender:
        with pytest.raises(warpring.Closed):
            tx.send(b"no more")
        launch("send", sender.config, ramp(700))
        assert rx.recv() == ramp(700).cpu().numpy().tobytes()
        receiver, got = rx.for_kernels(), ramp(700)
        launch("send", sender.config, ramp(700, 5))
        launch("recv", receiver.config, got)
        receiver.synchronize()
        assert got.equal(ramp(700, 5)) and sender.consumers == 1
    launch("recv", receiver.config, got)
    with pytest.raises(warpring.Closed), receiver:
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("failure", [TimeoutError, warpring.Mismatch, warpring.PeerDied])
@pytest.mark.parametrize("language", ["cupy", "triton"])
def test_a_kernel_s_failure_becomes_an_exception(ring, launch, language, failure):
    (tx, rx), out = ring("cuda", **SMALL), ring("cuda", **SMALL)[0].for_kernels()
    rx.timeout = SHORT
    if failure is warpring.Mismatch:
        tx.send(ramp(3))
    elif failure is warpring.PeerDied:
        tx.abort()
    with pytest.raises(failure, match="ring0"), rx.for_kernels() as receiver:
        if language == "cupy":
            launch("recv", receiver.config, ramp(2))
        else:
            double_words[(1,)](wt.config_of(receiver), wt.config_of(out), 1000)
    out.abort()


@pytest.mark.gpu
def test_an_end_outlives_its_kernels_and_a_close_stops_them(launch):
    tx, got = warpring.Producer.create("kept", **SMALL), ramp(4)
    launch("recv", warpring.Consumer.open("kept").for_kernels().config, got)
    gc.collect()
    tx.send(torch.ones(4, dtype=torch.int32))
    assert got.tolist() == [1] * 4
    tx.abort()
    receiver = warpring.Consumer.create("stopped", device="cuda", **SMALL).for_kernels()
    config = receiver.config
    launch("recv", config, got)
    with pytest.raises(TimeoutError, match="kernels"):
        receiver.synchronize(SHORT)
    receiver.close()
    torch.cuda.synchronize()
    launch("recv", config, got)
    assert got.tolist() == [1] * 4


@pytest.mark.gpu
def test_ends_that_kernels_could_not_follow_are_refused_and_stay(ring):
    tx, rx = ring("cuda", **SMALL)
    tx.share(ramp(4))
    with pytest.raises(ConnectionRefusedError, match="shares"):
        rx.for_kernels()
    assert rx.recv().equal(ramp(4))


@pytest.mark.gpu
def test_an_extension_takes_the_config(ring, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
    launcher = (
        "void launch(warpring::RingConfig ring, long from, int count) { send<<<1, 64>>>(ring, (int*)from, count); }"
    )
    binding = BINDING + 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("launch", launch); }'
    options = {"extra_include_paths": [warpring.get_include()], "build_directory": os.fspath(tmp_path)}
    extension = cpp_extension.load_inline("sender", binding, SOURCE + launcher, no_implicit_headers=True, **options)
    (tx, rx), sent, got = ring("cuda", **SMALL), ramp(700), ramp(700, 1)
    with tx.for_kernels() as sender:
        extension.launch(sender.config, sent.data_ptr(), len(sent))
        with pytest.raises(TypeError):
            extension.launch(bytes(80), 0, 0)
    rx.recv_into(got)
    assert got.equal(sent)


@pytest.mark.gpu
@pytest.mark.parametrize("broadcast", [False, True])
def test_triton_programs_publish_slots_over_many_laps_and_launches(ring, device, broadcast):
    (tx, rx), rows = ring(device, consumer="cpu", broadcast=broadcast, **SMALL), ramp(50 * 256).view(50, 256)
    expected = [row.numpy().tobytes() for row in rows.cpu()]
    with tx.for_kernels() as sender:
        for _ in range(3):
            send_rows[(50,)](wt.config_of(sender), rows, 1024, 256)
        assert [rx.recv(LONG, tag=100 + row % 50) for row in range(150)] == expected * 3
        send_rows[(1,)](wt.config_of(sender), rows, 1025, 256)
        with pytest.raises(warpring.Mismatch, match="1025"):
            sender.synchronize()
        sender.abort()
    with pytest.raises(warpring.PeerDied):
        rx.recv()


@pytest.mark.gpu
def test_triton_programs_receive_slots_and_packets(device):
    rx = warpring.Consumer.create("rows", device=device, **SMALL)
    rows, facts = (
        torch.zeros(60, 256, dtype=torch.int32, device="cuda"),
        torch.zeros(60, dtype=torch.int64, device="cuda"),
    )
    sent = [torch.full((2 if row % 3 else 200,), row + 1, dtype=torch.int32) for row in range(60)]
    with warpring.Producer.open("rows", device="cpu") as tx, rx.for_kernels() as receiver:
        tx.send(b"starts its use of the GPU")
        recv_rows[(1,)](wt.config_of(receiver), rows, facts, 1, 256)
        recv_rows[(4,)](wt.config_of(receiver), rows, facts, 60, 256)
        for row, values in enumerate(sent):
            tx.send(values.numpy().tobytes(), None if row % 2 else row)
    assert [row[row != 0].tolist() for row in rows.cpu()] == [values.tolist() for values in sent]
    assert facts.tolist() == [values.nbytes * 1000 + (0 if row % 2 else row) for row, values in enumerate(sent)]


@pytest.mark.gpu
@pytest.mark.parametrize("broadcast", [False, True])
def test_triton_words_travel_as_packets_or_in_slots(ring, broadcast):
    (tx, back), (out, rx) = ring(broadcast=broadcast, **SMALL), ring(broadcast=broadcast, **SMALL)
    with back.for_kernels() as back, out.for_kernels() as out:
        double_words[(1,)](wt.config_of(back), wt.config_of(out), 100)
        for number in range(-50, 50):
            tx.send((number << 40).to_bytes(8, "little", signed=True), 3 if number % 5 == 0 else None)
            assert int.from_bytes(rx.recv(), "little", signed=True) == number << 41
