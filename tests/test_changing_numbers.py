"""Python numbers that change between calls: eager's results, the match kept, and few graphs."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend._cli.programs import iou

from support import ALWAYS, QUICK, assert_near, boxes, new_graphs, ops_that_run, outcome, randn

FLOATS, INTEGERS = (0.5, 0.75, 1.25, 0.25), (2, 3, 4, 5)


def labels(a):
    return torch.arange(len(a), device=a.device)


def eye(a):
    return torch.eye(len(a), dtype=torch.bool, device=a.device)


def capped(a, b, cap):
    return F.cross_entropy(
        cap * (F.linear(a, b, b[:, 0]) / cap).tanh(), labels(a), label_smoothing=0.1
    )


def nearest(a, b, k):
    return ((a[:, None] > 0) != (b > 0)).sum(-1).topk(k, largest=False).values


def padded(a, b, width):
    images = F.pad(a.detach().view(1, 1, 6, 8), (0, width, 0, width))
    return F.conv2d(images, b.detach()[:3, :3].expand(2, 1, 3, 3))


# Two graphs serve all values: one for the first, and one in which the number is an input.
AS_INPUTS = {
    "bounds": (lambda a, b, n: F.silu(a).clamp(max=n) * b.clamp(-n, n), FLOATS),
    "whole bound": (lambda a, b, n: a.clamp_min(n - 4) * b, INTEGERS),
    "threshold": (lambda a, b, n: torch.where(a > n, a, 0) * b, FLOATS),
    "floor of an IoU": (lambda a, b, n: iou(a[:, None, :4], b[:, :4]).clamp(min=n - 1), FLOATS),
    "ignore_index": (lambda a, b, n: F.cross_entropy(a @ b.T, labels(a), ignore_index=n), INTEGERS),
    "weighted ignore_index": (lambda a, b, n: F.nll_loss((a @ b.T).log_softmax(1), labels(a), b[:, 0].detach().exp(), ignore_index=n), INTEGERS),
    "cap": (capped, FLOATS),
    "whole cap": (capped, INTEGERS),
    "cap by parts": (lambda a, b, n: (n * (a @ b.T / n).tanh()).logsumexp(1), FLOATS),
    "margin": (lambda a, b, n: F.cross_entropy(a @ b.T - n * eye(a), labels(a)), FLOATS),
    "temperature after a mask": (lambda a, b, n: ((a @ b.T).masked_fill(eye(a), -torch.inf) / n).logsumexp(1), FLOATS),
    "temperature after a bias": (lambda a, b, n: (F.linear(a, b, b[:, 0]) / n).logsumexp(1), FLOATS),
    "k": (nearest, INTEGERS),
    "padding": (padded, INTEGERS),
}  # fmt: skip
# torch compiles these again for each value, with any backend.
AS_CONSTANTS = {
    "smoothing": (lambda a, b, n: F.cross_entropy(a @ b.T, labels(a), label_smoothing=n / 2), FLOATS),
    "slope": (lambda a, b, n: F.leaky_relu(a, n) * b, FLOATS),
    "fill": (lambda a, b, n: (a @ b.T).masked_fill(eye(a), n).logsumexp(1), FLOATS),
}  # fmt: skip


def follow(program, numbers, args, options):
    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=options, fullgraph=True)
    with new_graphs() as count:
        for number in numbers:
            given = *args, number
            got, eager, exact = (
                outcome(f, given, wide=wide)[0]
                for f, wide in ((compiled, False), (program, False), (program, True))
            )
            assert_near(got, eager, exact)
            assert ops_that_run(lambda given=given: compiled(*given)), number
    return count()


def quarters(device):
    """Some lie exactly on a bound."""
    return [(torch.randint(-6, 7, (6, 8)) / 4).to(device).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("name", AS_INPUTS)
def test_a_number_that_becomes_an_input(name, device):
    args = quarters(device)
    if "IoU" in name:
        if torch.__version__ < "2.12":
            pytest.skip("this torch takes a graph for each bound of the clamp, with any backend")
        args = [boxes(6, grad=True, device=device) for _ in args]
    assert follow(*AS_INPUTS[name], args, QUICK) == 2


@pytest.mark.parametrize("name", AS_CONSTANTS)
def test_a_number_that_stays_a_constant(name):
    program, numbers = AS_CONSTANTS[name]
    assert follow(program, numbers, quarters("cpu"), QUICK) <= len(numbers)


def test_a_float_does_not_go_stale_in_torchs_cache(device):
    """The last clamp fixes the number while AOTAutograd traces, and the product makes it an input."""

    def program(a, b, number):
        return (F.silu(a) * b).cumsum(0).clamp(max=number) * number

    follow(program, FLOATS, [randn(6, 8, grad=False, device=device) for _ in range(2)], ALWAYS)


def test_images_that_are_padded_to_a_multiple_share_a_graph():
    def stem(x, weight):
        return F.conv2d(F.pad(x, (0, -x.shape[3] % 16, 0, -x.shape[2] % 16)), weight)

    torch.compiler.reset()
    compiled, weight = torch.compile(stem, backend="fused", options=QUICK), torch.randn(4, 3, 3, 3)
    with new_graphs() as count:
        for x in (torch.randn(1, 3, 17 + n, 19 + 2 * n) for n in range(5)):
            torch.testing.assert_close(compiled(x, weight), stem(x, weight))
    assert count() == 2 and ops_that_run(lambda: compiled(x, weight))
