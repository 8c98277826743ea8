import json
import os
import subprocess
import sys
import zipapp
from xml.etree import ElementTree

import pytest
import torch

from fused_backend._cli import bench, build, demo
from fused_backend._cli.chart import chart
from fused_backend._cli.main import main

SCRIPT = """
import sys, torch
gate = lambda x: x[0].relu() * x[1]
options = {"fused.policy": "always", "fused.downstream": "aot_eager"}
print(sys.argv[1:], torch.compile(gate, options=options)(torch.ones(2, 3, requires_grad=True)).sum().item())
torch.compile(lambda x: x[0].sigmoid() * x[1], backend="eager")(torch.ones(2, 3))
sys.exit(int(sys.argv[-1]))
"""


@pytest.fixture(autouse=True)
def own_main(monkeypatch):
    """A script that is run stays `__main__`."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "my script.py").write_text(SCRIPT)
    torch.compiler.reset()
    return str(path)


def test_demo(capsys):
    torch.compiler.reset()
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.count(" replaced ") == 8 and "All agree with eager." in output
    assert ("There is no GPU" in output) != torch.cuda.is_available()


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(demo, "distance", lambda *_: float("nan"))
    monkeypatch.setattr(
        demo,
        "programs_and_inputs",
        lambda on_gpu, every=demo.programs_and_inputs: list(every(on_gpu))[5:6],
    )
    torch.compiler.reset()
    assert main(["demo"]) == 1
    assert "DIFFERS" in capsys.readouterr().out


def test_doctor(capsys):
    assert main(["doctor"]) == (not torch.cuda.is_available())
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[3:8]] == ["ok"] * 5


def test_doctor_names_the_cure(monkeypatch, capsys):
    monkeypatch.setenv("FUSED_BACKEND_NVCC", "/no/such/nvcc")
    assert main(["doctor"]) == 1
    assert "pip install 'cuda-toolkit[" in capsys.readouterr().out


def test_run_reports_and_passes_arguments_and_status_on(script, capsys):
    before = torch.compile, list(sys.argv)
    assert main(["run", script, "--flag", "a b", "3"]) == 3
    captured = capsys.readouterr()
    assert "['--flag', 'a b', '3'] 3.0" in captured.out
    assert "my script.py:3" in captured.err and "1 of 1 matches replaced" in captured.err
    assert (torch.compile, sys.argv) == before


SELF_PORTRAIT = """
import pickle, sys
class Own: pass
print(__file__, __name__, __package__, type(__loader__), type(__builtins__), sys.argv, sys.path[0])
print(type(pickle.loads(pickle.dumps(Own()))))
"""


@pytest.mark.parametrize(
    "command_line",
    [
        ["app/__main__.py", "--", "-x", "--"],
        ["./link.py", "--help", "--version"],
        ["--", "link.py", ""],
        ["app", "a"],
        ["app.pyz"],
    ],
    ids=" ".join,
)
def test_run_starts_a_script_as_python_does(command_line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(SELF_PORTRAIT)
    (tmp_path / "link.py").symlink_to("app/__main__.py")
    zipapp.create_archive("app")
    assert main(["run", *command_line]) == 0
    expected = subprocess.check_output([sys.executable, *command_line], text=True)
    assert capsys.readouterr().out == expected


BARE_PYTHON = """
import os, sys
sys.modules["fcntl"] = None
import torch._dynamo
del os.geteuid
import fused_backend
from fused_backend._cli import main, programs
main.main(["doctor"])
options, x = {"fused.policy": "always"}, torch.ones(2, 4)
print(fused_backend.explain(programs.reglu, x, options=options))
print(torch.compile(programs.reglu, backend="fused", options=options)(x).sum())
"""


def test_a_script_that_works_on_after_its_last_line(tmp_path):
    (path := tmp_path / "server.py").write_text(
        """
import atexit, pickle, threading, torch
class State: ...
def serve():
    threading.main_thread().join()
    gate = torch.compile(lambda x: x[0].relu() * x[1], backend="fused", options=options)
    print(gate(torch.ones(2, 3, requires_grad=True)).sum().item())
options = {"fused.policy": "always", "fused.downstream": "aot_eager"}
torch.compile(torch.sin, options=options)(torch.ones(2, requires_grad=True))
threading.Thread(target=serve).start()
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(State()))).__name__))
"""
    )
    done = subprocess.run(
        [sys.executable, "-m", "fused_backend", "run", path], capture_output=True, text=True
    )
    assert done.stdout.split() == ["3.0", "State"] and "failed" not in done.stderr


def test_it_works_without_docstrings_asserts_or_unix_modules():
    warnings = "error:fused-backend:UserWarning"
    run = subprocess.run(
        [sys.executable, "-OO", "-W", warnings, "-c", BARE_PYTHON], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "one builds" in run.stdout and "1 of 1 matches" in run.stdout
    assert "tensor(4.)" in run.stdout


def test_accelerate_launch_takes_the_name(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "train.py").write_text(
        "import accelerate; print(accelerate.Accelerator().state.dynamo_plugin.to_kwargs())"
    )
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    run = subprocess.run(
        [*launch, "--dynamo_backend", "fused", script],
        env=os.environ | {"HF_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "'backend': 'fused'" in run.stdout, run.stderr


def test_build_makes_what_a_script_needs(script, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_BACKEND_CACHE", str(tmp_path / "cache"))
    assert main(["build", "--arch", "sm_89", script, "0"]) == 0
    assert [path.name.rsplit("-", 3)[0] for path in (tmp_path / "cache").glob("*.so")] == [
        "gated_gate-sm_89"
    ]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_build_without_a_script_covers_every_family(arch, monkeypatch):
    monkeypatch.setattr(build, "load", lambda kernels, arch: built.extend(kernels))
    built = []
    torch.compiler.reset()
    assert main(["build", "--arch", arch]) == 0
    assert {kernel.source.split("/")[0] for kernel in built} == {
        "contrastive",
        "pairs",
        "search",
        "ranking",
        "gated",
        "boxes",
        "hamming",
        "conv",
    }
    assert any(kernel.hopper for kernel in built) == (arch == "sm_90")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["run"], "a script is required"),
        (["run", "nowhere.py"], "no file 'nowhere.py'"),
        (["build", "--arch", "sm_70"], "not sm_80 or a later"),
    ],
)
def test_bad_command_lines(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "zzz"], "matches none of"),
        (["--only", "("], "regular expression"),
        (["--json", "no/such/x.json"], "existing folder"),
    ],
)
def test_bench_checks_before_it_measures(arguments, message, capsys):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_bench_table_and_chart():
    result = {
        "inductor": {"us": 900, "peak_bytes": 4e9},
        "fused": {"us": 300, "peak_bytes": 1e9},
        "eager": {},
    }
    run = {
        "card": "A <card>",
        "torch": "2",
        "workloads": [{"name": "a & b", "family": "boxes", "floor_us": 200, **result}],
    }
    assert bench.summary(run).splitlines()[-1].split() == [
        "a",
        "&",
        "b",
        "200",
        "us",
        "no",
        "memory",
        "900",
        "us",
        "300",
        "us",
        "3.00x",
        "4.0",
        "GB",
        "1.0",
        "GB",
    ]
    assert {"a & b", "3.0x", "25%"} <= {
        element.text for element in ElementTree.fromstring(chart(run))
    }


@pytest.mark.gpu
def test_bench(tmp_path):
    assert (
        main(
            [
                "bench",
                "--only",
                "IoU matrix",
                "--json",
                str(tmp_path / "x.json"),
                "--chart",
                str(tmp_path / "x.svg"),
            ]
        )
        == 0
    )
    (row,) = json.loads((tmp_path / "x.json").read_text())["workloads"]
    assert row["fused"]["replaced"] == 1 and row["fused"]["distance"] < 1e-5
