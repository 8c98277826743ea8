"""Finds nvcc, a host compiler and ninja, and says what to install when one is missing."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]'"
OLDEST_NVCC = 12
OLDEST_GPU = (8, 0)


class BuildError(RuntimeError):
    """A kernel cannot be built here. The message names the cause, and the cure if there is one."""


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str

    @property
    def libraries(self) -> Path:
        """pip's toolkit keeps its libraries in `lib`, where nvcc does not look by itself."""
        return self.path.resolve().parent.parent / "lib"


def architecture(device: torch.device | int) -> str:
    """The target that nvcc builds for, to run on `device`."""
    if torch.version.hip:
        raise BuildError("the kernels are written for NVIDIA GPUs, and this torch is a ROCm build")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_GPU:
        raise BuildError(
            f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor};"
            " the kernels need an Ampere GPU (8.0) or a later one"
        )
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def cuda_major_version() -> int:
    """Returns CUDA's major version, which decides which drivers can run a library.

    It is taken from torch, or from nvcc if torch is a CPU build.
    """
    return _major(torch.version.cuda or find_nvcc().version)


def find_nvcc() -> Nvcc:
    """The first working nvcc whose major version is that of torch's own CUDA."""
    wanted = _major(torch.version.cuda) if torch.version.cuda else None
    chosen = os.path.expanduser(os.environ.get("FUSED_BACKEND_NVCC", ""))
    paths = [Path(shutil.which(chosen) or chosen)] if chosen else _usual_places()
    rejected = []
    for path in paths if chosen else filter(Path.is_file, paths):
        version = _version(path)
        major = _major(version) if version else 0
        if not version:
            rejected.append(f"{path} does not run")
        elif major < OLDEST_NVCC or wanted not in (None, major):
            rejected.append(f"{path} is CUDA {version}, and torch has {torch.version.cuda}")
        else:
            return Nvcc(path.absolute(), version)
    cure = "Correct or unset FUSED_BACKEND_NVCC, and install" if chosen else "Install"
    found = f" ({'; '.join(rejected)})" if rejected else ""
    raise BuildError(f"no usable nvcc was found{found}. {cure} one with: {INSTALL_NVCC}")


def find_host_compiler() -> Path:
    for name in (os.environ.get("CXX"), "g++", "clang++"):
        if name and (found := shutil.which(name)):
            return Path(found).absolute()
    raise BuildError("nvcc needs a C++ compiler. Install g++, for example: apt-get install g++")


def find_ninja() -> Path:
    try:
        import ninja  # its program is not on the PATH unless the environment is activated

        found = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
    except ImportError:
        found = shutil.which("ninja")
    if not found:
        raise BuildError("ninja was not found. Install it with: pip install ninja")
    return Path(found).absolute()


def _major(version: str) -> int:
    return int(version.split(".")[0])


def _usual_places() -> Iterator[Path]:
    if spec := importlib.util.find_spec("nvidia"):
        for folder in spec.submodule_search_locations or ():
            yield from sorted(Path(folder).glob("cu*/bin/nvcc"), reverse=True)
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "bin", "nvcc")
    if found := shutil.which("nvcc"):
        yield Path(found)
    yield Path("/usr/local/cuda/bin/nvcc")


@functools.cache
def _version(nvcc: Path) -> str:
    try:
        run = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    found = re.search(r"\bV(\d+\.\d+\.\d+)", run.stdout)
    return found[1] if found else ""
