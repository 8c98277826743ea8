"""Separable windows, and the blurred maps that feed one formula, as in SSIM."""

import pytest
import torch
import torch.nn.functional as F

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_replaced,
    on_fake_gpu,
    replaced,
    rewritten,
)


def bell(like, taps=7):
    """It is lopsided, so that a flipped or a transposed window shows."""
    return torch.softmax(
        -((torch.arange(taps, device=like.device, dtype=like.dtype) - 2.6) ** 2) / 5, 0
    )


def window(like):
    return torch.outer(bell(like, 9), bell(like)).expand(3, 1, 9, 7).contiguous()


def blur(x, filters=None):
    return F.conv2d(x, window(x) if filters is None else filters, padding=(4, 3), groups=3)


def similarity(mx, my, xx, yy, xy, floor=1e-2):
    return (
        (2 * mx * my + floor)
        * (2 * (xy - mx * my) + 0.1)
        / ((mx**2 + my**2 + floor) * (xx - mx**2 + yy - my**2 + 0.1))
    )


def signals(x, y):
    return x, y, x * x, y**2, x * y


def ssim_map(x, y, floor=1e-2):
    filters = window(x)
    return similarity(*(blur(t, filters) for t in signals(x, y)), floor)


def in_one_batch(x, y):
    x, y = (F.pad(t, (3, 3, 3, 3), "reflect") for t in (x, y))
    filters = (bell(x)[:, None] @ bell(x)[None]).expand(3, 1, 7, 7)
    maps = F.conv2d(torch.cat(signals(x, y)), filters, groups=3).split(len(x))
    return similarity(*maps).reshape(len(x), -1).mean(-1)


def by_two_layers(x, y):
    taps = bell(x).repeat(3, 1, 1, 1)

    def blurred(t):
        t = F.conv2d(
            F.pad(t, (3, 2, 0, 0), "replicate").view(-1, 3, *t.shape[2:3], t.shape[3] + 5),
            taps,
            groups=3,
        )
        return F.conv2d(F.pad(t, (0, 0, 1, 4), "replicate"), taps.mT, groups=3)

    return ((1 - similarity(*map(blurred, signals(x, y)))) / 2).clamp(0, 1).sum()


def local_variance(x, y):
    box = torch.ones(3, 1, 5, 4, dtype=x.dtype, device=x.device) / 20
    mean, square = (F.conv2d(t, box, padding=(6, 0), groups=3) for t in (x - y, (x - y) ** 2))
    return square - mean * mean


def normalised_window(x, y):
    filters = bell(x, 9).exp()[:, None] * bell(x).sqrt()
    return blur(x * y, (filters / filters.sum()).repeat(3, 1, 1, 1))


AS_ONE_OP = {
    "a loss": lambda x, y: 1 - ssim_map(x, y.detach()).mean(),
    "a map": ssim_map,
    "means of planes": lambda x, y: ssim_map(x, y).mean((0, 2, 3), keepdim=True),
    "means of rows": lambda x, y: ssim_map(x, y).mean(3),
    "a floor in a tensor": lambda x, y: ssim_map(x, y, y.detach().max() / 50).sum((2, 3)),
    "no gradient": lambda x, y: ssim_map(x.detach(), y.detach()).mean(),
    "a detached signal": lambda x, y: blur(x * x.detach()) + y,
    "one batch": in_one_batch,
    "two layers": by_two_layers,
    "a box": local_variance,
    "a normalised window": normalised_window,
}


def images(device="cpu", dtype=torch.float32):
    return [torch.rand(2, 3, 37, 45).to(device, dtype).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", AS_ONE_OP)
def test_blurred_formulas(name, dynamic, device):
    report = assert_replaced("conv", AS_ONE_OP[name], *images(device), dynamic=dynamic)
    assert replaced(report) == ["conv"], str(report)


@pytest.mark.parametrize("name", AS_ONE_OP)
def test_no_layer_is_left(name):
    code = rewritten(AS_ONE_OP[name], *images())
    assert code.count("fused._blurred_formula") == 1 and "conv2d" not in code


@pytest.mark.parametrize("name", ["a loss", "one batch"])
def test_through_inductor(name, device):
    assert_replaced("conv", AS_ONE_OP[name], *images(device), options=ALWAYS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits(dtype, device):
    assert_replaced("conv", ssim_map, *images(device, dtype))


def test_channels_last(device):
    given = (x.detach().contiguous(memory_format=torch.channels_last) for x in images(device))
    assert_replaced("conv", ssim_map, *(x.requires_grad_() for x in given))


def test_a_view_of_a_channels_last_map_has_eagers_strides(device):
    def program(x):
        view = (blurred := blur(x)).view(blurred.shape)
        return view, view.contiguous().add_(1)

    x = images(device)[0].detach().contiguous(memory_format=torch.channels_last)
    assert_replaced("conv", program, x.requires_grad_())


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_upcast_images_give_a_float32_map(dtype, trained, device):
    def program(x):
        return blur((wide := x.float()) * wide) - blur(wide) ** 2

    x = (images(device)[0].detach() * 2000).to(dtype).requires_grad_(trained)
    assert_replaced("conv", program, x)


def test_an_empty_batch():
    assert_agrees(two_results, *(x[:0] for x in images()))


def test_a_nan_reaches_the_pixels_that_see_it(device):
    x, y = images(device)
    x.data[1, 2, 30, 33] = torch.nan
    assert_replaced("conv", ssim_map, x, y)


def test_taps_at_the_ends_of_float32(device):
    def program(x):
        filters = torch.outer(bell(x, 9) * 1e30, bell(x) * 1e-30).expand(3, 1, 9, 7)
        return blur(x, filters) * blur(x * x, filters)

    assert_replaced("conv", program, images(device)[0])


def test_without_a_gradient_one_window_takes_two_passes(device):
    def program(x):
        return F.conv2d(x, window(x), stride=2, groups=3).relu()

    x = images(device)[0].detach()
    assert_replaced("conv", program, x)
    assert "fused._separable_conv2d" in rewritten(program, x)


@pytest.mark.parametrize("scale", [1e6, 1e-9, 0])
@pytest.mark.parametrize("options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"])
def test_a_window_in_float16_whose_factors_lie_beyond_it(scale, options, device):
    def program(x, column):
        filters = torch.outer(column, bell(x)) / (scale or 1)
        with torch.autocast(device, torch.float16):
            return blur(x, filters.expand(3, 1, 9, 7))

    x = images(device)[0].detach()
    assert_replaced("conv", program, x, bell(x, 9) * scale, options=options)


def two_results(x, y):
    mx, my = F.conv2d(torch.cat([x, y]), window(x), groups=3).chunk(2)
    return mx * my, mx - my


@pytest.mark.parametrize(
    "program",
    [
        two_results,
        lambda x, y: (m := blur(x)) * blur(y) + m.flip(3),
        lambda x, y: blur(x, window(x) + 0.01) * blur(y),
        lambda x, y: blur(x, window(x).half().to(x.dtype)),
        lambda x, y: blur(x, torch.outer(y[0, 0, 0, :9], bell(x)).expand(3, 1, 9, 7)),
        lambda x, y: blur(x * y[:1]) / (1 + blur(y[:, :, :1].expand_as(x))),
        lambda x, y: blur(blur(x).tanh()) * y.mean(),
        lambda x, y: blur(F.pad(x, (1, 1, 1, 1), value=0.5)),
        lambda x, y: (blur(s := x * y).sin(), s),
    ],
)
def test_near_misses(program):
    assert replaced(assert_agrees(program, *images()))


@pytest.mark.parametrize(("side", "pays"), [(700, True), (40, False)])
def test_the_default_policy(side, pays):
    def inputs():
        return [torch.empty(2, 3, side, side, requires_grad=x) for x in (True, False)]

    assert replaced(on_fake_gpu(AS_ONE_OP["a loss"], inputs)) == ["conv"] * pays


@pytest.mark.parametrize("step", [lambda x: F.pad(x, [0] * 4), lambda x: x.view(x.shape)])
def test_no_gradient_passes_a_step_under_no_grad(step):
    def program(x):
        filters = window(x)
        with torch.no_grad():
            frozen = step(x)
        return blur(frozen, filters) * blur(step(x), filters)

    assert_agrees(program, torch.rand(2, 3, 20, 20, requires_grad=True))


def test_a_part_of_the_batch_whose_map_is_detached_gets_zeros():
    def program(x, y):
        first, second = blur(torch.cat([x, y])).chunk(2)
        return first * second.detach()

    assert_agrees(program, *(torch.rand(2, 3, 20, 20, requires_grad=True) for _ in range(2)))


@pytest.mark.parametrize("metric", [ssim_map, in_one_batch])
def test_a_metric_of_a_trained_prediction(metric):
    def program(x, y):
        with torch.no_grad():
            return metric(x, y)

    images = torch.rand(2, 3, 20, 20, requires_grad=True), torch.rand(2, 3, 20, 20)
    assert len(assert_replaced("conv", program, *images).matches) == 1
