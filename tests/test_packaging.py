"""Installed outside the checkout, the backend works in a script that never imports it."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
SCRIPT = """
import sys, patterns, torch
assert [name for name in sys.modules if "fused_backend." in name] == ["fused_backend._accelerate"]
gate = torch.compile(lambda x: x[0].relu() * x[1], backend="fused", options={"fused.policy": "always"})
x = torch.ones(2, 3, device="cuda" if torch.cuda.is_available() else "cpu")
with torch.profiler.profile() as trace:
    assert gate(x).sum() == 3
assert "fused::_gate" in {event.name for event in trace.events()}
print(patterns.MINE, sys.modules["fused_backend.patterns"].__file__, sys.modules["fused_backend.csrc"].__file__)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files that the package is made from."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("fused_backend", "patterns", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [
            *PIP,
            "wheel",
            "--no-deps",
            "--no-build-isolation",
            "-w",
            folder,
            f"git+{source.as_uri()}",
        ],
        check=True,
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_source_under_one_import_name(wheel, source):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (
        p.relative_to(source)
        for top in ("fused_backend", "patterns", "csrc")
        for p in (source / top).rglob("*")
        if p.is_file()
    )
    assert packed == {
        str(p if p.parts[0] == "fused_backend" else "fused_backend" / p) for p in files
    }


def test_the_wheel_takes_the_prereleases_of_torch_that_containers_ship(wheel):
    (metadata,) = (name for name in zipfile.ZipFile(wheel).namelist() if name.endswith("METADATA"))
    lines = zipfile.ZipFile(wheel).read(metadata).decode().splitlines()
    (torch,) = (
        Requirement(x.split(":")[1]) for x in lines if x.startswith("Requires-Dist: torch>")
    )
    assert "2.11.0a0+eb65b36914.nv26.2" in torch.specifier and "2.10.1" not in torch.specifier


def test_it_works_beside_a_users_own_patterns(wheel, tmp_path):
    subprocess.run([*PIP, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    (tmp_path / "patterns.py").write_text("MINE = 'mine'")
    (tmp_path / "script.py").write_text(SCRIPT)
    # -S leaves out the editable install, which works through a .pth file.
    path = os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])
    run = subprocess.run(
        [sys.executable, "-S", "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("mine ") and run.stdout.count(str(tmp_path / "site")) == 2


def test_a_checkout_in_the_current_folder_is_whole():
    code = "import fused_backend.csrc as csrc; print(csrc.__file__)"
    run = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=ROOT, capture_output=True, text=True
    )
    assert run.stdout.strip() == str(ROOT / "csrc" / "__init__.py"), run.stderr
