"""Compiles the kernels that the cache lacks, in parallel, with nvcc under ninja."""

import hashlib
import logging
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from fused_backend.build import cache
from fused_backend.build.kernel import SOURCES, Kernel
from fused_backend.build.toolchain import (
    BuildError,
    Nvcc,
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
)


def build(kernels: Iterable[Kernel], arch: str) -> dict[Kernel, Path]:
    """The library of each kernel for `arch` (such as "sm_80"). Needs no GPU."""
    nvcc = find_nvcc()
    cache.check_private()
    libraries = {kernel: cache.location() / _file_name(kernel, arch, nvcc) for kernel in kernels}
    if missing := _missing(libraries):
        with cache.writing() as folder, ExitStack() as locks:
            for library in sorted(missing.values()):  # in one order, so that none can deadlock
                locks.enter_context(cache.locked(library))
            if missing := _missing(missing):  # another process may have held the lock
                with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as work:
                    _compile(missing, arch, nvcc, Path(work))
    return libraries


def _file_name(kernel: Kernel, arch: str, nvcc: Nvcc) -> str:
    key = hashlib.sha256(repr((kernel.fingerprint(), FLAGS, nvcc.version)).encode())
    return f"{kernel.name}-{arch}-{key.hexdigest()[:24]}.so"


def _missing(libraries: dict[Kernel, Path]) -> dict[Kernel, Path]:
    return {kernel: path for kernel, path in libraries.items() if not cache.is_whole(path)}


def _compile(libraries: dict[Kernel, Path], arch: str, nvcc: Nvcc, work: Path) -> None:
    # A warning, because logging shows one without being set up.
    log.warning(
        "fused-backend: building %d CUDA kernel%s for %s, once. That takes a few seconds each.",
        len(libraries),
        "s" * (len(libraries) > 1),
        arch,
    )
    # nvcc hands its arguments to a shell again, so it is given relative paths alone.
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
