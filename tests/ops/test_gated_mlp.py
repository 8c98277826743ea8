"""The trained layer with its down projection, which only the backend calls."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend.ops.gated import GATED_MLP, layer_gradient
from fused_backend.ops.gated.autograd import Down
from fused_backend.ops.gated.projections import Layer

from support import FLOATS, assert_near, assert_same, in_another_layout, outcome, randn

pytestmark = pytest.mark.usefixtures("either_path")
SWIGLU, BF16 = "silu(x0) * x1", torch.bfloat16
PLAIN = "x", "first", "second", "down"


def fused(given):
    layer = {"second": None, "formula": SWIGLU} | {k: given[k] for k in given if k in Layer._fields}
    return GATED_MLP(*Layer(**layer), *Down(**{k: given[k] for k in given if k in Down._fields}))


def plain(given):
    def projected(name):
        side = F.linear(given["x"], given[name], given.get(f"{name}_bias"))
        if f"{name}_reduced" not in given:
            return side
        return side + F.linear(given[f"{name}_reduced"], given[f"{name}_expansion"])

    first, second = torch.cat([projected(x) for x in PLAIN[1:3] if x in given], 1).chunk(2, 1)
    gates = F.silu(first) * second
    weights = [name for name in ("down", "down_reduction") if name in given]
    return [F.linear(gates, given[x], given.get(f"{x}_bias")) for x in weights] or [gates]


def tensors(names, rows=70, depth=24, width=40, dtype=BF16, device="cpu", trained=None, rank=8):
    wide = width if "second" in names else 2 * width
    shapes = {"x": (rows, depth), "down": (depth, width), "down_bias": (depth,)}
    shapes["down_reduction"] = rank, width
    for side in PLAIN[1:3]:
        shapes |= {side: (wide, depth), f"{side}_bias": (wide,)}
        shapes |= {f"{side}_reduced": (rows, rank), f"{side}_expansion": (wide, rank)}

    def made(name):
        scale = 1 if name == "x" else max(shapes[name][-1], 1) ** -0.5
        tensor = (randn(*shapes[name], grad=False, device=device) * scale).to(dtype)
        return tensor.requires_grad_(trained in (None, name))

    return {name: made(name) for name in names}


EVERYTHING = [
    x for x in Layer._fields + Down._fields if not x.endswith(("formula", "constants", "dropout"))
]


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        (1, 8, 8),
        (300, 72, 200),
        (1100, 264, 2104),
        (300, 1544, 136),
        (2100, 1536, 2104),
        (4100, 8, 2104),
        (0, 8, 8),
        (50, 13, 7),
    ],
)
@pytest.mark.parametrize("names", [PLAIN, ("x", "first", "down")], ids=["two", "packed"])
def test_sizes(names, rows, depth, width, device):
    # A CPU without AVX-512 takes minutes for the large products in bfloat16.
    dtype = torch.float32 if device == "cpu" and rows > 1000 else BF16
    assert_same(fused, plain, tensors(names, rows, depth, width, dtype, device))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "absent", ["nothing", "second", "down", "_re", "second_re", "bias"], ids="without {}".format
)
def test_biases_and_adapters(absent, dtype, device):
    names = [x for x in EVERYTHING if absent not in x.replace("expansion", "reduced")]
    assert_same(fused, plain, tensors(names, dtype=dtype, device=device))


@pytest.mark.parametrize("trained", EVERYTHING)
def test_one_trained_tensor(trained, device):
    given = tensors(EVERYTHING, dtype=torch.float32, device=device, trained=trained)
    if trained.startswith("down"):  # or the other product would claim a gradient too
        given["x"].requires_grad_()
    assert_same(fused, plain, given)


def test_an_adapter_whose_rank_leaves_rows_unaligned(device):
    assert_same(fused, plain, tensors(EVERYTHING, rank=3, device=device))


@pytest.mark.parametrize("used", [0, 1])
def test_a_product_that_is_not_used_gives_its_weight_no_gradient(used, device):
    given = tensors(EVERYTHING, device=device)
    assert_same(lambda x: fused(x)[used], lambda x: plain(x)[used], given)


@pytest.mark.parametrize("layout", [in_another_layout, lambda x: x.detach().T.contiguous().T])
@pytest.mark.parametrize("names", [PLAIN, ("x", "first", "down")], ids=["two", "packed"])
def test_layouts(names, layout, device):
    given = {k: layout(x).requires_grad_() for k, x in tensors(names, device=device).items()}
    assert_same(fused, plain, given)


def test_transposed_weights_get_gradients_like_them(device):
    given = {k: x.detach().T.contiguous().T for k, x in tensors(PLAIN, device=device).items()}
    weights = [given[name].requires_grad_() for name in PLAIN[1:]]
    grads = torch.autograd.grad(fused(given)[0].sum(), weights)
    assert [x.stride() for x in grads] == [x.stride() for x in weights]


def test_a_hook_may_give_the_stored_tensors_another_layout(device):
    def hooked(given):
        with torch.autograd.graph.saved_tensors_hooks(in_another_layout, lambda x: x):
            return fused(given)

    assert_same(hooked, plain, tensors(PLAIN, device=device))


@pytest.mark.parametrize("width", [200, 13])
def test_dropout(width, device):
    given = tensors(PLAIN, 300, 72, width, device=device)
    torch.manual_seed(1)
    _, kept = torch.native_dropout(given["x"].new_ones(300, width), 0.25, True)

    def dropping(given):
        torch.manual_seed(1)
        return fused(given | {"dropout": 0.25})

    def masking(given):
        (gates,) = plain({name: given[name] for name in PLAIN[:3]})
        return F.linear(gates * kept / 0.75, given["down"])

    assert_same(dropping, masking, given)


def test_a_nan_reaches_the_gradients_that_it_does_in_eager(device):
    given = tensors(PLAIN, device=device)
    given["first"].data[3, 5] = torch.nan
    got, eager = (outcome(program, (given,))[0] for program in (fused, plain))
    assert_near(got, eager, outcome(plain, (given,), wide=True)[0])
    assert any(x.isnan().any() and not x.isnan().all() for x in got[1:5])


@pytest.mark.parametrize("width", [8, 2104, 7])
@pytest.mark.parametrize("has_weight", [False, True])
def test_gradients_written_over_the_sides_have_the_same_bits(has_weight, width, device):
    def make(*shape):
        return randn(*shape, grad=False, dtype=BF16, device=device)

    sides, weight = make(1100, 2 * width), make(72, width) if has_weight else None
    grad = make(1100, 72 if has_weight else width)
    others = grad, weight, SWIGLU, None, has_weight, None, 1.0, None
    wanted, found = layer_gradient.backward(sides, *others), []
    trigger = torch.ones((), requires_grad=True)
    trigger.register_hook(
        lambda _: found.extend(layer_gradient.backward.overwriting(sides, *others))
    )
    trigger.backward()
    assert found[0] is sides and len(found) == len(wanted) and all(map(torch.equal, found, wanted))


def test_opcheck(device):
    given = tensors(PLAIN, 5, 8, 16, device=device)
    layer = Layer(given["x"], given["first"], given["second"], SWIGLU)
    torch.library.opcheck(GATED_MLP, (*layer, *Down(given["down"])))
