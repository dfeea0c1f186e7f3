import subprocess
import sys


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
