"""Every name in python_api.txt is still there, and takes every call that it took."""

import concurrent.futures
import contextlib
import inspect
import pathlib

import pytest

import warpring

LINES = pathlib.Path(__file__).with_name("python_api.txt").read_text().splitlines()


@pytest.fixture
def instances():
    """One of each class, since some names exist only on an instance."""
    with contextlib.ExitStack() as stack:
        tx = stack.enter_context(warpring.Producer.create("ring"))
        rx = stack.enter_context(warpring.Consumer.open("ring", 30))
        listener = stack.enter_context(warpring.Listener.bind("server"))
        group = stack.enter_context(warpring.Group.join("group", 0, 1, 30))
        queue = stack.enter_context(contextlib.closing(warpring.Queue()))
        client = stack.enter_context(concurrent.futures.ThreadPoolExecutor()).submit(
            warpring.Channel.open, "server", 30
        )
        event = listener.wait(30)
        channel = stack.enter_context(client.result())
        tx.send(b"x")
        header = rx.peek(30)
        rx.recv(30)
        yield {type(made).__name__: made for made in (tx, rx, header, channel, listener, event, group, queue)}


def assert_takes_every_call(now, was):
    order = [name for name, given in now.parameters.items() if given.kind is given.POSITIONAL_OR_KEYWORD]
    for place, (name, old) in enumerate(was.parameters.items()):
        new = now.parameters[name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), name
        assert old.kind is old.KEYWORD_ONLY or order.index(name) == place, name
        # A native function shows a default that is no literal as `...`.
        assert old.default is old.empty or new.default in (old.default, ...), name
    for name in now.parameters.keys() - was.parameters.keys():
        new = now.parameters[name]
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), name


@pytest.mark.parametrize("line", [line for line in LINES if line and not line.startswith("#")])
def test_a_released_name(instances, line):
    path, _, parameters = line.removesuffix(")").partition("(")
    top, _, member = path.partition(".")
    assert top in warpring.__all__
    found = getattr(instances[top], member) if member else getattr(warpring, top)
    if "(" in line:
        assert_takes_every_call(inspect.signature(found), inspect.signature(eval(f"lambda {parameters}: None")))


def test_the_exceptions_keep_their_bases():
    assert issubclass(warpring.Error, RuntimeError)
    assert all(issubclass(kind, warpring.Error) for kind in (warpring.Closed, warpring.Mismatch, warpring.PeerDied))
