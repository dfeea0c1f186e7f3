"""The released `warpring.h` and `warpring.cuh`, against today's library and today's headers."""

import os
import pathlib
import re
import subprocess

import pytest

ROOT = pathlib.Path(__file__).parents[2]
BUILT = ROOT / "target/debug"
RELEASED = pathlib.Path(os.environ["WARPRING_RELEASE"])
INCLUDES = {name: [f"-I{tree}/c/include", f"-I{tree}/cuda"] for name, tree in [("released", RELEASED), ("today", ROOT)]}
C, CPP = ["cc", "-std=c11", "-xc"], ["g++", "-std=c++17", "-xc++"]
# The status is a promise, and the wording is not.
ANY_WORDING = """
#include "check.h"
#undef FAILS
#define FAILS(call, status, words) CHECK((call) == (status) && *warpring_last_error())
"""


@pytest.fixture
def run(tmp_path):
    """Builds a program against one set of headers and today's library, and gives the lines that it prints."""

    def run(compiler, headers, source, *flags):
        program, library = tmp_path / "program", [f"-L{BUILT}", f"-Wl,-rpath,{BUILT}", "-lwarpring", "-pthread"]
        command = [*compiler, "-", "-Werror", *INCLUDES[headers], *flags, *library, "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        return subprocess.check_output([program], text=True).splitlines()

    return run


def code_of(path):
    return re.sub(r"//.*", "", path.read_text())


def fields_of(code):
    """Each (struct, field) of the structs that hold only data."""
    for struct, body in re.findall(r"struct (?:alignas\(\d+\) )?(\w+) \{([^{}]*)\}", code):
        for field in re.findall(r"(\w+)(?:\[\w+\])*[,;]", body):
            yield struct, field


def printing(values):
    lines = "".join(f'printf("{value} = %lld\\n", (long long)({value}));\n' for value in values)
    return f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{\n{lines}}}\n"


def places(fields):
    for struct, field in fields:
        yield from (f"offsetof({struct}, {field})", f"sizeof((({struct}*)0)->{field})")


@pytest.mark.parametrize("headers", INCLUDES)
@pytest.mark.parametrize("program", ["messages.c", "many_peers.c", "groups.c", "failures.c", "pools.c", "shrinking.c"])
def test_a_released_c_program_passes_its_own_checks(run, program, headers):
    assert run(C, headers, f'{ANY_WORDING}#include "{program}"\n', f"-I{RELEASED}/c/tests") == []


def test_every_c_function_is_there_with_its_type(run):
    """This reaches the calls that need a GPU, which no program here can run."""
    code = code_of(RELEASED / "c/include/warpring.h")
    prototypes = re.findall(r"^(?:const )?\w+ \*?warpring_\w+\([^)]*\);", code, re.MULTILINE)
    names = re.findall(r"(warpring_\w+)\(", code)
    assert len(prototypes) == len(names) > 0
    uses = f"void (*uses[])(void) = {{{', '.join(f'(void (*)(void)){name}' for name in names)}}};"
    # C refuses a second declaration that differs from the first.
    again = [*re.findall(r"^typedef \w+ \w+;", code, re.MULTILINE), *prototypes]
    assert run(C, "today", "\n".join(['#include "warpring.h"', uses, *again, printing([])])) == []


def test_every_c_constant_and_field_is_as_it_was(run):
    code = code_of(RELEASED / "c/include/warpring.h")
    fields = list(fields_of(code))
    can_grow = {struct for struct, field in fields if field == "size"}
    sizes = [f"sizeof({struct})" for struct in sorted({struct for struct, _ in fields} - can_grow)]
    source = '#include "warpring.h"\n' + printing([*re.findall(r"#define (\w+) \d", code), *places(fields), *sizes])
    assert run(C, "today", source) == run(C, "released", source)


def test_a_kernel_s_layout_changes_only_with_its_version(run):
    """Running the header as C++ cannot show this for words that only a GPU's peer uses, such as the doorbell."""
    code = code_of(RELEASED / "cuda/warpring/layout.cuh")
    # A private name may go, and a spare word may find a use.
    kept = set(re.findall(r"\w+", "".join(map(code_of, (ROOT / "cuda/warpring").iterdir()))))
    fields = [pair for pair in fields_of(code) if kept >= set(pair) and not pair[1].startswith("spare")]
    constants = [name for name in re.findall(r"\b([A-Z_]+) = ", code) if name in kept]
    enums = re.findall(r"enum class (\w+) : \w+ \{([^}]*)\}", code)
    codes = [f"{enum}::{name}" for enum, body in enums for name in re.findall(r"\w+", body)]
    start = '#include "warpring.cuh"\nusing namespace warpring;\nusing namespace detail;\n'

    def both(values):
        return [run(CPP, headers, start + printing(values)) for headers in INCLUDES]

    was, now = both(["LAYOUT_VERSION"])
    refusal = ["offsetof(RingConfig, layout_version)", "sizeof(RingConfig)", "Status::LayoutMismatch"]
    was, now = both(refusal + ([*constants, *codes, *places(fields)] if was == now else []))
    assert now == was


@pytest.mark.parametrize("source", ["tests/gpu/kernels.cu", "c/tests/gpu.cu", "tests/toolchain/peer.cpp"])
def test_a_released_cuda_program_compiles_against_today_s_headers(source, tmp_path):
    command = [os.environ.get("NVCC", "nvcc"), "-std=c++17", "-arch=sm_80", *INCLUDES["today"], "-c", RELEASED / source]
    assert subprocess.run([*command, "-o", tmp_path / "out.o"]).returncode == 0
