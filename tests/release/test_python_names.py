"""Every public name of the released package is still there, and takes every call that it took."""

import ast
import importlib
import inspect
import os
import pathlib

import pytest

import warpring

PACKAGE = pathlib.Path(os.environ["WARPRING_RELEASE"], "python/warpring")
MODULES = {"warpring": "__init__.py", "warpring.torch": "torch/__init__.py"}


def definitions_in(folder):
    trees = [ast.parse(path.read_text()) for path in sorted(folder.glob("*.py"))]
    return {node.name: node for tree in trees for node in tree.body if hasattr(node, "name")}


def members_of(cls, known):
    """Each name, with its definition."""
    for base in cls.bases:
        if parent := known.get(ast.unparse(base).partition("[")[0]):
            yield from members_of(parent, known)
    for node in cls.body:
        name = ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        if not name.startswith("_") or name.endswith("__") and name not in ("__init__", "__del__"):
            yield name, node


def released_names():
    for module, file in MODULES.items():
        known, body = definitions_in((PACKAGE / file).parent), ast.parse((PACKAGE / file).read_text()).body
        (exports,) = [node.value for node in body if ast.unparse(node).startswith("__all__")]
        for top in ast.literal_eval(exports):
            yield pytest.param(module, top, None, known.get(top), id=top)
            for name, node in members_of(known[top], known) if isinstance(known.get(top), ast.ClassDef) else ():
                yield pytest.param(module, top, name, node, id=f"{top}.{name}")


def signature_of(function):
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return inspect.signature(eval(f"lambda {ast.unparse(function.args)}: None"))


def assert_takes_every_call(now, was):
    order = [name for name, given in now.parameters.items() if given.kind is given.POSITIONAL_OR_KEYWORD]
    for place, (name, old) in enumerate(was.parameters.items()):
        new = now.parameters[name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), name
        assert old.kind is not old.POSITIONAL_OR_KEYWORD or order.index(name) == place, name
        assert old.default in (old.empty, new.default), name
    for name in now.parameters.keys() - was.parameters.keys():
        new = now.parameters[name]
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), name


@pytest.mark.parametrize(("module", "top", "member", "was"), list(released_names()))
def test_a_released_name(module, top, member, was):
    found = getattr(importlib.import_module(module), top)
    if isinstance(was, ast.AnnAssign):
        assert any(member in inspect.get_annotations(cls) or member in vars(cls) for cls in found.__mro__)
        return
    found = inspect.getattr_static(found, member) if member else found
    if isinstance(was, ast.FunctionDef | ast.AsyncFunctionDef):
        assert isinstance(found, property) == ("property" in map(ast.unparse, was.decorator_list))
        function = getattr(found, "fget", None) or getattr(found, "__func__", found)
        assert_takes_every_call(inspect.signature(function), signature_of(was))


def test_the_exceptions_keep_their_bases():
    assert issubclass(warpring.Error, RuntimeError)
    assert all(issubclass(kind, warpring.Error) for kind in (warpring.Closed, warpring.Mismatch, warpring.PeerDied))
