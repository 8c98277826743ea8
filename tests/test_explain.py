import mmap
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fused_backend
from fused_backend import Finding, Report, _rewrite
from fused_backend._cli import programs
from fused_backend._state import SavedState

from support import explain, randn


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=1):
        self.calls = self.calls + 1
        result = programs.reglu(self.dropout(self.norm(x.mul_(scale))))
        result.sum().backward()
        with torch.no_grad():
            self.norm.weight += 1


def test_a_match_names_its_family_and_line():
    (match,) = explain(programs.reglu, randn(3, 8)).matches
    line = programs.reglu.__code__.co_firstlineno + 2
    assert (match.family, match.replaced, match.reason, match.source) == (
        "gated",
        True,
        "",
        f"programs.py:{line}",
    )


def test_the_table():
    matches = [
        Finding("contrastive", True, "", "train.py:41", "4096x128, 65536x128", 1_073_741_824),
        Finding("conv", False, "cuDNN is as fast", "net.py:7", "8x3x9x9"),
    ]
    assert_expected_inline(
        str(Report(matches, ["A note."])),
        """\
family       source       shapes               saves   outcome
contrastive  train.py:41  4096x128, 65536x128  1.1 GB  replaced
conv         net.py:7     8x3x9x9              -       left alone: cuDNN is as fast
1 of 2 matches replaced.
A note.""",
    )
    assert str(Report()) == "Nothing to replace."


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: lambda *a, **k: m(*a, **k),
        lambda m: torch.compile(m, backend="eager"),
    ],
)
def test_state_is_left_as_it_was(wrap, device):
    model, x = Restless().to(device), randn(4, 8, grad=False, device=device)
    model.norm.bias.grad = torch.ones(8, device=device)

    def state():
        tensors = [x, *model.state_dict().values(), model.norm.bias.grad, torch.get_rng_state()]
        return [
            t.clone() for t in tensors + ([torch.cuda.get_rng_state()] if device == "cuda" else [])
        ]

    before = state()
    assert fused_backend.explain(wrap(model), x, scale=3).matches
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model.norm.weight.grad is None


def mapped(path, size, access):
    with path.open("w+b") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the buffer is not writable
        file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=access), dtype=torch.uint8)


def test_a_read_only_memory_map_is_neither_copied_nor_written(tmp_path):
    codes = mapped(tmp_path / "codes", 2**36, mmap.ACCESS_READ).view(-1, 8)
    (match,) = explain(lambda x: (x[:4, None] != x[:4]).sum(-1), codes).matches
    assert match.family == "hamming"


def test_a_file_that_the_program_only_reads_is_not_written(tmp_path):
    codes = mapped(path := tmp_path / "codes", 64, mmap.ACCESS_COPY).view(-1, 8)
    assert explain(programs.hamming, codes, codes).matches
    with path.open("r+b") as file:
        file.write(b"\7")
    assert codes[0, 0] == 7  # a page that had been written would no longer follow the file


def test_only_the_viewed_part_of_a_huge_tensor_is_copied(tmp_path):
    whole = mapped(tmp_path / "table", 2**36, mmap.ACCESS_WRITE)
    column, repeated = whole.view(4, -1)[:, 5], whole[:1].expand(2**36)
    explain(lambda x, y: x.add_(y[:4] + 1), column, repeated)
    assert not column.any()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[2:7:2],
        lambda x: x.unfold(0, 4, 1),
        lambda x: x.view(3, 4).T[1:],
        lambda x: x[3].expand(5, 5),
        lambda x: x.view(torch.int16)[1::3],
        lambda x: x[:0],
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_overlapping_views_get_their_first_values_back(view, inference):
    with torch.inference_mode(inference):
        x = torch.arange(1.0, 13)
        (state := SavedState()).save(part := view(x))
        part.zero_()
        state.save(x)
        x.add_(1)
    state.restore()
    assert torch.equal(x, torch.arange(1.0, 13))


def test_nothing_is_built_and_calls_can_be_repeated(monkeypatch, device):
    monkeypatch.setattr(_rewrite, "load_kernels_of", None)
    for width in (8, 8, *range(10, 30, 2)):
        assert len(explain(programs.reglu, randn(3, width, device=device)).matches) == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function or a module, not Tensor"):
        fused_backend.explain(torch.ones(1))
    with pytest.raises(ValueError, match="unknown option"):
        fused_backend.explain(programs.reglu, randn(2, 2), options={"fused.x": 1})
