import ast
import graphlib
import pathlib
import subprocess
import sys

import warpring


def test_it_imports_no_framework_and_works_without_them(peer, ring):
    code = """
        assert not {"torch", "numpy"} & set(sys.modules)
        sys.modules["torch"] = sys.modules["numpy"] = None
        import array
        with warpring.Producer.create("r") as tx, warpring.Consumer.open("r") as rx:
            tx.send({"k": array.array("h", [1, 2])})
            assert rx.recv() == {"k": array.array("h", [1, 2])}
            with tx.reserve((1, 2), "float32") as slot:
                slot[0, 0], slot[0, 1] = 1, 2
            assert rx.recv().tolist() == [[1, 2]]
    """
    peer(code).finish()


def test_the_command_starts_its_second_process():
    command = [sys.executable, "-m", "warpring"]
    assert "round trip" in subprocess.check_output([*command, "pingpong"], text=True)
    assert subprocess.run([*command, "nonsense"], capture_output=True).returncode == 2


def test_no_module_imports_one_that_imports_it():
    package, imports = pathlib.Path(warpring.__file__).parent, {}
    for file in package.rglob("*.py"):
        imports[file] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for name in node.names:
                    places = (*source.glob(f"{name.name}.py*"), source.with_suffix(".py"), source / "__init__.py")
                    imports[file].update([place for place in places if place.exists()][:1])
    assert len(imports) > 15 and any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()
