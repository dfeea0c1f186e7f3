"""Processes that stay up between tests, since importing PyTorch and starting CUDA cost more than the tests."""

import contextlib
import datetime
import faulthandler
import functools
import importlib
import inspect
import logging
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import warpring.torch  # noqa: F401

# A GPU's time is scarce, and a CPU may be shared with a build.
TIMEOUTS = {"cpu": 30, "cuda:0": 15}
_PRELOADED = ["pytest", "torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"]
_processes = {}


def on_ranks(*worlds, killed=None, timeout=None):
    """Makes a test whose body runs on every rank of a fresh process group.

    A world is a number of ranks, or a string with a letter for each rank's machine. The body's arguments are `rank`,
    `size`, and pytest's own. The rank `killed` must die. `timeout` is the group's, and the test gets twice that.
    """

    def decorate(body):
        wanted = inspect.signature(body).parameters

        @functools.wraps(body)
        def test(world, **arguments):
            _run(body, "a" * world if isinstance(world, int) else world, arguments, killed, timeout)

        names = ["world", *(name for name in wanted if name not in ("rank", "size"))]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        test.body = body
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate


def _run(body, machines, arguments, killed, timeout):
    timeout = timeout or TIMEOUTS[arguments.get("device", "cpu")]
    with tempfile.TemporaryDirectory() as folder:
        waiting = {_connection_to(rank): rank for rank in range(len(machines))}
        for connection, rank in waiting.items():
            connection.send((body.__module__, body.__name__, rank, machines, folder, timeout, arguments))
        failures, deadline = {}, time.monotonic() + 2 * timeout
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    failure = connection.recv()
                except EOFError:
                    status = _retire(rank)
                    failure = None if rank == killed else f"exited with {status}"
                if failure:
                    failures[rank], deadline = failure, min(deadline, time.monotonic() + 3)
        for rank in waiting.values():
            failures[rank] = "did not finish"
            _retire(rank)
    if failures:
        # A fault on the GPU would fail all of that process's later tests too.
        for rank in failures.keys() & _processes.keys():
            _retire(rank)
        pytest.fail("\n".join(f"rank {rank}: {failure}" for rank, failure in failures.items()), pytrace=False)
    assert killed not in _processes


def _connection_to(rank):
    if rank not in _processes:
        # Otherwise an import that asks for a GPU would start CUDA in the server, and its children could not.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        _processes[rank] = process, ours
    return _processes[rank][1]


def _retire(rank):
    process, connection = _processes.pop(rank)
    connection.close()
    # Killing a busy MPS client can take the others down.
    if "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        process.kill()
    process.join(5)
    return process.exitcode


@pytest.fixture(scope="session", autouse=True)
def retire_ranks():
    yield
    for _, connection in _processes.values():
        connection.close()
    while _processes:
        _processes.popitem()[1][0].join(10)


def _serve(connection):
    torch.set_num_threads(1)
    faulthandler.enable(sys.__stderr__)
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_failure_of(*connection.recv()))


def _failure_of(module, name, rank, machines, folder, timeout, arguments):
    os.environ.update(WARPRING_DIR=folder, WARPRING_MACHINE=machines[rank], GLOO_SOCKET_IFNAME="lo")
    if len(set(machines)) == 1:
        del os.environ["WARPRING_MACHINE"]
    faulthandler.dump_traceback_later(2 * timeout - 1, file=sys.__stderr__)
    try:
        body = getattr(importlib.import_module(module), name).body
        place = {"rank": rank, "size": len(machines)}
        arguments |= {key: value for key, value in place.items() if key in inspect.signature(body).parameters}
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group("warpring", f"file://{folder}/store", limit, len(machines), rank)
        body(**arguments)
        dist.destroy_process_group()
    except BaseException:
        if dist.is_initialized():
            dist.group.WORLD.abort()
            dist.destroy_process_group()
        # A failed start has used up a name, which the other ranks may not have.
        dist.distributed_c10d._world.group_count = 0
        return traceback.format_exc(-8)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None


def meet(name):
    """A barrier that owes nothing to the backend."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


def values(seed, shape, device, dtype=torch.float32):
    """Small whole numbers, which every dtype reduces exactly."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 4, shape if isinstance(shape, tuple) else (shape,), generator=generator).to(device, dtype)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def settle(device):
    """Raises the failure of any collective so far, which a GPU reports late."""
    if device != "cpu":
        dist.barrier()


@contextlib.contextmanager
def logged_warnings():
    """Gives a list that grows with the text of each."""
    texts, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("warpring")
    handler.emit = lambda record: texts.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield texts
    finally:
        logger.removeHandler(handler)
