"""Compiles the kernels that the cache lacks, in parallel, with nvcc under ninja."""

import ctypes
import hashlib
import logging
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from fused_backend.build import cache
from fused_backend.build.kernel import SOURCES, Kernel
from fused_backend.build.toolchain import (
    BuildError,
    Nvcc,
    cuda_major_version,
    find_host_compiler,
    find_ninja,
    find_nvcc,
)

log = logging.getLogger(__name__)

FLAGS = (
    "-O3",
    "-std=c++17",
    "--expt-relaxed-constexpr",
    "--shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    # g++ defines _GNU_SOURCE, under which glibc 2.42 and later declare rsqrt as noexcept. That
    # contradicts CUDA's declaration. The price is that <mutex> and <thread> cannot be included.
    "-U_GNU_SOURCE",
    "-D_DEFAULT_SOURCE",
)

_loaded: dict[Path, ctypes.CDLL] = {}


def build(kernels: Iterable[Kernel], arch: str) -> dict[Kernel, Path]:
    """Returns the path of each kernel's library for `arch` (such as "sm_80"), built if missing.

    Needs no GPU. If the cache holds them all, it needs no compiler either, and writes nothing.
    """
    return _find_or_build(kernels, arch, cache.is_whole)


def load(kernels: Iterable[Kernel], arch: str) -> dict[Kernel, ctypes.CDLL]:
    """Like `build`, but loads the libraries. A cached one that does not load is built again."""
    problems: dict[Path, str] = {}

    def loads(library: Path) -> bool:
        if library not in _loaded and cache.is_whole(library):
            try:
                _loaded[library] = _open(library)
            except (OSError, AttributeError) as error:
                problems[library] = str(error)
        return library in _loaded

    try:
        libraries = _find_or_build(kernels, arch, loads)
    except BuildError as error:
        if problem := next(iter(problems.values()), None):
            raise BuildError(f"a cached kernel does not load ({problem}), and {error}") from error
        raise
    for library in libraries.values():
        if not loads(library):
            raise BuildError(
                f"a kernel that was just built does not load ({problems.get(library, library)})."
                " If the cache is mounted noexec, set FUSED_BACKEND_CACHE to another folder"
            )
    return {kernel: _loaded[library] for kernel, library in libraries.items()}


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.fused_error_text.restype = ctypes.c_char_p
    library.fused_walk.restype = ctypes.c_int64
    return library


def _find_or_build(
    kernels: Iterable[Kernel], arch: str, is_usable: Callable[[Path], bool]
) -> dict[Kernel, Path]:
    cache.check_private()
    libraries, missing = {}, {}
    for kernel in kernels:
        own = cache.path_for(_name(kernel, arch))
        if found := next(filter(is_usable, cache.candidates(own)), None):
            libraries[kernel] = found
        else:
            libraries[kernel] = missing[kernel] = own
    if missing:
        nvcc = find_nvcc()
        with cache.writing() as folder, ExitStack() as locks:
            for library in sorted(missing.values()):  # a fixed lock order prevents deadlocks
                locks.enter_context(cache.locked(library))
            # Another process may have built some while it held their locks.
            if missing := {k: path for k, path in missing.items() if not is_usable(path)}:
                with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as work:
                    _compile(missing, arch, nvcc, Path(work))
    return libraries


def _name(kernel: Kernel, arch: str) -> str:
    """Returns the library's name, which contains its cache key.

    nvcc's exact version is not in the key, so that a host without nvcc finds the library.
    """
    key = hashlib.sha256(repr((kernel.fingerprint(), FLAGS, cuda_major_version())).encode())
    return f"{kernel.name}-{arch}-{key.hexdigest()[:24]}"


def _compile(libraries: dict[Kernel, Path], arch: str, nvcc: Nvcc, work: Path) -> None:
    if sys.platform != "linux":
        raise BuildError(f"the kernels can only be built on Linux, not on {sys.platform}")
    # This is logged as a warning, because Python prints warnings even if logging is not set up.
    log.warning(
        "fused-backend: building %d CUDA kernel%s for %s, once. That takes a few seconds each.",
        len(libraries),
        "s" * (len(libraries) > 1),
        arch,
    )
    # nvcc passes its arguments through a shell again, so these links give it simple relative paths.
    (work / "csrc").symlink_to(SOURCES)
    (work / "lib").symlink_to(nvcc.libraries)
    target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    command = [str(nvcc.path), f"-ccbin={find_host_compiler()}", *FLAGS, target, "-Icsrc", "-Llib"]
    rules = ["rule nvcc", f"  command = {shlex.join(command).replace('$', '$$')} $own $in -o $out"]
    for number, kernel in enumerate(libraries):
        (work / str(number)).mkdir()
        (work / str(number) / "generated.cuh").write_text(kernel.generated)
        macros = " ".join(f"-DFUSED_{name}={value}" for name, value in kernel.macros)
        rules += [f"build {number}.so: nvcc csrc/{kernel.source}", f"  own = -I{number} {macros}"]
    (work / "build.ninja").write_text("\n".join(rules) + "\n")
    run = subprocess.run([find_ninja(), "-k", "0"], cwd=work, capture_output=True, text=True)
    failed = set(re.findall(r"^FAILED:.* (\d+)\.so", run.stdout, re.MULTILINE))
    for number, library in enumerate(libraries.values()):
        if run.returncode == 0 or (failed and str(number) not in failed):
            cache.publish(work / f"{number}.so", library)
    if run.returncode:
        lines = (run.stdout + run.stderr).splitlines()
        cause = [line for line in lines if not line.startswith(("[", "FAILED", str(nvcc.path)))]
        raise BuildError(
            f"nvcc {nvcc.version} failed to build for {arch}:\n" + "\n".join(cause)[:4000]
        )
