"""The cache and the toolchain. Most tests build with a stand-in for nvcc that logs its calls."""

import os
import platform
import signal
import subprocess
import sys
import time

import pytest
import torch

from fused_backend import FusedBackendWarning
from fused_backend._cli import programs
from fused_backend._observers import listening
from fused_backend.build import BuildError, Kernel, build, cache, load, toolchain
from fused_backend.build import kernel as kernel_module

from support import on_fake_gpu

KERNEL = Kernel.of(
    "hamming/rows.cu", T=torch.int64, OUT=torch.int64, BY_DIFFERENCE=False, PACKED=False
)
BUILD = f"import os; from fused_backend.build import *; os.write(1, bytes(*build([{KERNEL!r}], 'sm_80').values()) + b'\\n')"
STAND_IN = """#!/bin/sh
[ "$1" = --version ] && echo "V$(cat "$0.version")" && exit
for last; do :; done
echo "$last" >> "$0.log"
echo begun > "$last"
sleep "${SLOW:-0}"
case "$*" in *BROKEN*) echo "error: no such thing"; exit 1;; esac
echo finished >> "$last"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_BACKEND_CACHE", str(path := tmp_path / "a cache; $HOME 'x'"))
    return path


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    path = tmp_path / "my tools $x" / "nvcc"
    path.parent.mkdir()
    path.write_text(STAND_IN)
    path.chmod(0o755)
    path.with_suffix(".version").write_text(f"{torch.version.cuda or '13.0'}.1")
    path.with_suffix(".log").touch()
    monkeypatch.setenv("FUSED_BACKEND_NVCC", str(path))
    return path


def builds(nvcc):
    return len(nvcc.with_suffix(".log").read_text().splitlines())


def test_the_real_compiler_builds_into_a_private_folder_with_an_odd_name(folder):
    (library,) = build([KERNEL], "sm_80").values()
    assert library.parent == folder and library.read_bytes().startswith(b"\x7fELF")
    assert folder.stat().st_mode & 0o777 == 0o700


def test_eight_processes_build_once(nvcc):
    # Forked, so that torch is imported once.
    code = f"import os, fused_backend.build\nfor _ in range(3): os.fork()\n{BUILD}"
    run = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"SLOW": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert len(run.stdout.splitlines()) == 8 and len(set(run.stdout.splitlines())) == 1
    assert builds(nvcc) == 1


def test_a_killed_build_leaves_nothing_in_the_way(nvcc, folder):
    victim = subprocess.Popen(
        [sys.executable, "-c", BUILD], env=os.environ | {"SLOW": "20"}, start_new_session=True
    )
    while not builds(nvcc):
        assert victim.poll() is None
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.wait()
    assert not list(folder.glob("*.so"))
    assert build([KERNEL], "sm_80")[KERNEL].read_bytes().startswith(b"begun\nfinished\n")


def test_a_truncated_library_is_built_again(nvcc):
    library = build([KERNEL], "sm_80")[KERNEL]
    whole = library.read_bytes()
    library.write_bytes(whole[:-5])
    assert build([KERNEL], "sm_80")[KERNEL].read_bytes() == whole
    build([KERNEL], "sm_80")
    assert builds(nvcc) == 2


def test_whatever_the_compiler_reads_is_in_the_key(nvcc, tmp_path, monkeypatch):
    def library(kernel=KERNEL, arch="sm_80"):
        kernel_module._folder_digest.cache_clear()
        toolchain._version.cache_clear()
        return build([kernel], arch)[kernel]

    found = [
        library(),
        library(arch="sm_89"),
        library(Kernel(KERNEL.source)),
        library(Kernel(KERNEL.source, generated="//")),
    ]
    nvcc.with_suffix(".version").write_text("99.0.1")
    for module, name, value in [
        (torch.version, "cuda", "99.0"),
        (platform, "machine", lambda: "riscv64"),
        (platform, "libc_ver", lambda: ("musl", "1.2.5")),
    ]:
        monkeypatch.setattr(module, name, value)
        found.append(library())
    monkeypatch.setattr(kernel_module, "SOURCES", tmp_path)
    for name in ("common/a.cuh", "hamming/rows.cu"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("changed")
        found.append(library())
    kernel_module._folder_digest.cache_clear()
    assert len(set(found)) == len(found)


def test_a_library_serves_a_newer_glibc_but_not_an_older_one(nvcc, monkeypatch):
    def library(glibc):
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        return build([KERNEL], "sm_80")[KERNEL]

    first = library("2.35")
    assert library("2.100") == first != library("2.9")
    assert library("2.35") == first and builds(nvcc) == 2


@pytest.mark.skipif(not torch.version.cuda, reason="a CPU build of torch asks nvcc for its version")
def test_a_full_cache_needs_no_compiler_and_is_not_written(nvcc, folder, monkeypatch):
    libraries = build([KERNEL], "sm_80")
    nvcc.unlink()
    toolchain._version.cache_clear()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cache, "writing", None)
    assert build([KERNEL], "sm_80") == libraries


def test_a_cached_library_that_does_not_load_is_built_again(nvcc, monkeypatch):
    library = build([KERNEL], "sm_80")[KERNEL]  # whole, but no library
    with (
        monkeypatch.context() as patch,
        pytest.raises(BuildError, match=r"not load.*no usable nvcc"),
    ):
        patch.setenv("FUSED_BACKEND_NVCC", "/no/such/nvcc")
        load([KERNEL], "sm_80")
    monkeypatch.delenv("FUSED_BACKEND_NVCC")
    assert load([KERNEL], "sm_80")[KERNEL].fused_error_text(0) == b"no error"
    assert library.read_bytes().startswith(b"\x7fELF")


def test_nvcc_is_looked_up_on_the_path(nvcc, monkeypatch):
    monkeypatch.setenv("PATH", str(nvcc.parent), prepend=os.pathsep)
    monkeypatch.setenv("FUSED_BACKEND_NVCC", "nvcc")
    assert toolchain.find_nvcc().path == nvcc


def test_a_failed_build_shows_the_error_and_keeps_the_others(nvcc):
    with pytest.raises(BuildError, match="error: no such thing"):
        build([Kernel.of("hamming/rows.cu", BROKEN=1), KERNEL], "sm_80")
    build([KERNEL], "sm_80")
    assert builds(nvcc) == 2


def test_a_cache_that_others_can_write_is_refused(nvcc, folder):
    build([KERNEL], "sm_80")
    folder.chmod(0o777)
    with pytest.raises(BuildError, match="chmod 700"):
        build([KERNEL], "sm_80")


def test_a_macro_cannot_carry_a_command():
    with pytest.raises(ValueError, match="a number or a name"):
        Kernel.of("hamming/rows.cu", T="int; true")


def no_space(*args):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (lambda patch, nvcc, folder: nvcc.unlink(), r"does not run.*pip install 'cuda-toolkit"),
        (
            lambda patch, nvcc, folder: nvcc.with_suffix(".version").write_text("11.8.0"),
            r"is CUDA 11\.8\.0.*pip install",
        ),
        (
            lambda patch, nvcc, folder: (
                patch.setenv("PATH", str(nvcc.parent))
                or patch.setattr(toolchain, "_version", lambda _: "13.0.0")
            ),
            r"install g\+\+",
        ),
        (lambda patch, nvcc, folder: folder.touch(), "cannot be written.*FUSED_BACKEND_CACHE"),
        (
            lambda patch, nvcc, folder: patch.setattr(cache, "publish", no_space),
            "No space left.*FUSED_BACKEND_CACHE",
        ),
        (
            lambda patch, nvcc, folder: patch.setattr(
                torch.cuda, "get_device_capability", lambda _: (7, 5)
            ),
            "capability 7.5.*Ampere",
        ),
        (lambda patch, nvcc, folder: None, "does not load.*noexec"),
        (
            lambda patch, nvcc, folder: (
                folder.mkdir(0o700) or patch.setattr(os, "access", lambda path, _: path != folder)
            ),
            "cannot be read.*chmod -R a.rX",
        ),
    ],
    ids=[
        "missing",
        "mismatched",
        "no g++",
        "unwritable",
        "full",
        "old GPU",
        "unloadable",
        "unreadable",
    ],
)
def test_what_cannot_be_built_is_declined_with_one_warning(spoil, cure, nvcc, folder, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    spoil(monkeypatch, nvcc, folder)
    with pytest.warns(FusedBackendWarning, match=cure) as caught:
        reports = [
            on_fake_gpu(programs.reglu, lambda: [torch.empty(4, 8)], build=True) for _ in range(2)
        ]
    assert sum(warning.category is FusedBackendWarning for warning in caught) == 1
    assert not any(report.matches[0].replaced for report in reports)


@pytest.mark.gpu
def test_without_a_compiler_the_program_runs_through_inductor(nvcc):
    nvcc.unlink()
    x = torch.randn(4, 8, device="cuda")
    torch.compiler.reset()
    with pytest.warns(FusedBackendWarning, match="pip install"), listening() as report:
        torch.testing.assert_close(
            torch.compile(programs.reglu, backend="fused")(x), programs.reglu(x)
        )
    assert not report.matches[0].replaced
