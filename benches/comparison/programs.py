"""Finds the floors and peers in a folder, and builds there the ones that it lacks."""

import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BENCHES = Path(__file__).resolve().parents[1]
NCCL = "libnccl.so.2"
NVSHMEM = "libnvshmem_host.so.3"


class Unavailable(Exception):
    """Why something is left out."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def tool(name: str, variable: str = "") -> str:
    wanted = os.environ.get(variable, name)
    if found := shutil.which(wanted) or shutil.which(wanted, path="/usr/local/cuda/bin"):
        return found
    raise Unavailable(f"there is no {wanted}")


def find(file: str, home: Path | None, package: str) -> Path | None:
    """Looks in `home`, in the Python package whose folder is `package`, and then where the system installs."""
    homes = [*([home] if home else []), *(Path(entry, package) for entry in sys.path), Path("/usr/local"), Path("/usr")]
    folders = ("", "include", "lib", "lib64", "lib/x86_64-linux-gnu")
    paths = (home / folder / file for home in homes for folder in folders)
    return next((path.absolute() for path in paths if path.exists()), None)


def gpu_architecture() -> str:
    """GPU 0's, or the manual's where there is none to ask."""
    if smi := shutil.which("nvidia-smi"):
        query = [smi, "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
        if found := re.match(r"(\d+)\.(\d)", subprocess.run(query, capture_output=True, text=True).stdout):
            return f"sm_{found[1]}{found[2]}"
    return "sm_90"


def compile_with(command: list[str]) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        errors = [line for line in done.stdout.splitlines() if "error" in line or "fatal" in line]
        raise Unavailable("\n".join([f"`{' '.join(command)}` failed:", *(errors[:5] or [done.stdout[-1500:]])]))


@dataclass
class Programs:
    folder: Path
    # Where the user says that `nccl`, `nvshmem` and `flashinfer` are.
    homes: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists() and name not in self.left_out

    def leave_out(self, name: str, reason: object) -> None:
        if name not in self.left_out:
            self.left_out[name] = str(reason)
            note(f"Left out {name}: {reason}")

    def prepare(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(self._prepare, sorted(set(names))))

    def nccl(self) -> Path:
        """The library, which must accept several ranks on one GPU."""
        library = find(NCCL, self.homes.get("nccl", self.folder), "nvidia/nccl")
        if not library:
            raise Unavailable(f"there is no {NCCL}; give --nccl")
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            if image.find(b"MULTI_RANK_GPU_ENABLE") < 0:
                raise Unavailable(f"{library} refuses two ranks on one GPU; give --nccl a release such as 2.32.3")
        return library

    def library_path(self, name: str) -> str:
        """LD_LIBRARY_PATH for one program."""
        folders = [self.folder]
        if name.startswith("nccl_"):
            folders.insert(0, self.nccl().parent)
        if name == "nvshmem_peer" and (library := self._nvshmem(NVSHMEM)):
            folders.append(library.parent)
        return ":".join(filter(None, [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")]))

    def _nvshmem(self, file: str) -> Path | None:
        return find(file, self.homes.get("nvshmem"), "nvidia/nvshmem")

    def _prepare(self, name: str) -> None:
        try:
            if name.startswith("nccl_"):
                self.nccl()
            if not (self.folder / name).exists():
                self._build(name)
        except Unavailable as reason:
            self.leave_out(name, reason)

    def _build(self, name: str) -> None:
        out = self.folder / name
        match name:
            case "bare_word":
                compile_with([tool("cc", "CC"), "-O2", "-o", str(out), f"{BENCHES}/floors/bare_word.c"])
            case "floor":
                self._nvcc("floors/floor.cu", "-ldl")
            case "reduce_floor":
                self._build_with_flashinfer(name, self._all_reduce_flags)
            case "experts_floor":
                self._build_with_flashinfer(name, self._experts_flags)
            case "pcie_floor":
                self._nvcc("floors/pcie_floor.cu", "-std=c++20")
            case "nccl_peer" | "nccl_ranks" | "nccl_join":
                if not (header := find("nccl.h", self.homes.get("nccl", self.folder), "nvidia/nccl")):
                    raise Unavailable("there is no nccl.h; give --nccl")
                paths = f"-I{header.parent}", f"-L{self.nccl().parent}"
                # `nccl_ranks` exports a `dlsym` of its own.
                self._nvcc(f"peers/{name}.cu", "-std=c++20", *paths, f"-l:{NCCL}", "-Xlinker", "-E")
            case "nvshmem_peer":
                header, library = self._nvshmem("nvshmem.h"), self._nvshmem(NVSHMEM)
                if not header or not library:
                    raise Unavailable(f"it needs nvshmem.h and {NVSHMEM}; give --nvshmem")
                paths = f"-I{header.parent}", f"-L{library.parent}"
                self._nvcc("peers/nvshmem_peer.cu", "-rdc=true", *paths, "-lnvshmem_device", f"-l:{NVSHMEM}")
            case "iceoryx2-peer":
                manifest, target = BENCHES / "iceoryx2/Cargo.toml", self.folder / "target"
                options = "--release", "--examples", f"--manifest-path={manifest}", f"--target-dir={target}"
                compile_with([tool("cargo"), "build", *options])
                shutil.copy(target / "release/examples" / name, out)

    def _all_reduce_flags(self, data: Path) -> list[str]:
        return [f"-I{data}/spdlog/include"]

    def _experts_flags(self, data: Path) -> list[str]:
        inner, common = data / "csrc/nv_internal", ("envUtils", "tllmException", "logger", "stringUtils")
        sources = [f"{inner}/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"]
        sources += [f"{inner}/cpp/common/{name}.cpp" for name in common]
        # They include cuBLAS's and cuRAND's headers, which a compiler from pip lacks.
        libraries = [header.parent] if (header := find("curand_kernel.h", None, "nvidia/cu13")) else []
        folders = inner, inner / "include", data / "cutlass/include"
        last = [f"-Xcompiler=-idirafter,{folder}" for folder in libraries]
        return ["-DENABLE_BF16", *(f"-I{folder}" for folder in folders), *last, *sources]

    def _build_with_flashinfer(self, name: str, flags_for: Callable[[Path], list[str]]) -> None:
        source, home = f"floors/{name}.cu", self.homes.get("flashinfer")
        try:
            if not (header := find("flashinfer/comm/trtllm_allreduce_fusion.cuh", home, "flashinfer/data")):
                raise Unavailable("there are no headers of flashinfer-python; give --flashinfer")
            flags = f"-I{header.parents[2]}", *flags_for(header.parents[3])
            self._nvcc(source, "-std=c++20", "--expt-relaxed-constexpr", "-DPEER", *flags)
        except Unavailable as reason:
            self.leave_out("FlashInfer", reason)
            self._nvcc(source, "-std=c++20")

    def _nvcc(self, source: str, *flags: str) -> None:
        nvcc, out = tool("nvcc", "NVCC"), self.folder / Path(source).stem
        # nvcc looks for its libraries in lib64, and pip puts them in lib.
        own = f"-L{Path(nvcc).parents[1]}/lib"
        compile_with([nvcc, "-O3", f"-arch={gpu_architecture()}", "-o", str(out), f"{BENCHES}/{source}", *flags, own])
