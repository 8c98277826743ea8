import subprocess
import sys
from pathlib import Path

# PyDLL keeps the interpreter's lock during the call, so no Python code can step in.
HANGS = """
import ctypes
def test_that_hangs():
    ctypes.PyDLL(None).sleep(600)
"""


def test_a_test_that_hangs_outside_python_is_named_and_ended(tmp_path, pytestconfig):
    assert float(pytestconfig.getini("faulthandler_timeout")) > 0
    (tmp_path / "test_hang.py").write_text(HANGS)
    settings = Path(__file__).parent.parent / "pyproject.toml"
    shorter = ["-c", settings, "-o", "faulthandler_timeout=0.5", "-p", "no:cacheprovider"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *shorter, tmp_path], capture_output=True, text=True
    )
    assert run.returncode and "in test_that_hangs" in run.stderr
