"""The public convolution op, and the checks of its arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._autograd import needs_grad
from fused_backend.ops._checks import check_devices, check_floats
from fused_backend.ops._library import define_public
from fused_backend.ops._target import assumed
from fused_backend.ops.conv.raw import FORWARD, Convolution
from fused_backend.ops.conv.stage import IDENTITY, Stage, check_activation
from fused_backend.ops.conv.window import BORDERS, Window, is_channels_last, suits_channels_last
from fused_backend.ops.plan import either


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    padding_mode: str = "zeros",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str = IDENTITY,
    input_scale: Tensor | None = None,
    input_shift: Tensor | None = None,
    input_activation: str = IDENTITY,
    torch_backward: bool = False,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    eps: float = 0.0,
    input_mean: Tensor | None = None,
    input_variance: Tensor | None = None,
    input_eps: float = 0.0,
) -> Tensor:
    window = Window.of(stride, padding, dilation, groups, padding_mode)
    before = Stage(
        input_scale, input_shift, input_activation, input_mean, input_variance, input_eps
    )
    after = Stage(scale, shift, activation, mean, variance, eps)
    check_layer(input, weight, bias, window)
    _check_stage("input_", before, input, input.shape[-3])
    _check_stage("", after, input, weight.shape[0])

    is_batched = input.ndim == 4
    images = input if is_batched else input.unsqueeze(0)
    channels_last = _gives_channels_last(images, weight, groups)
    if needs_grad(images, weight, bias, *before.vectors, *after.vectors):
        # Backward needs the results of the stages and of the padding, so these run as separate ops.
        images = images if before.is_empty else before.apply(images).to(input.dtype)
        images, window = window.padded(images)
        result = Convolution.apply(images, weight, bias, window, channels_last, torch_backward)
        result = result if after.is_empty else after.apply(result).to(result.dtype)
    else:
        result = FORWARD(images, weight, bias, *window, channels_last, *before, *after)
    return result if is_batched else result.squeeze(0)


def _check_window(window: Window) -> None:
    for name in ("stride", "dilation"):
        if len(pair := getattr(window, name)) != 2 or min(pair) < 1:
            raise ValueError(f"conv2d: {name} must be two numbers of at least 1, not {pair}")
    if len(window.padding) != 4 or min(window.padding) < 0:
        raise ValueError(
            f"conv2d: padding must be 1, 2 or 4 numbers, none negative: {window.padding}"
        )
    if window.border not in BORDERS:
        raise ValueError(f"conv2d: padding_mode must be one of {BORDERS}, not {window.border!r}")


def check_layer(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> None:
    _check_window(window)
    others = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    check_floats("conv2d", None, input=input, **others)
    for name, tensor in others.items():
        if tensor.dtype != input.dtype:
            raise TypeError(f"conv2d: {name} is {tensor.dtype}, but input is {input.dtype}")
    if input.ndim not in (3, 4):
        raise ValueError(f"conv2d: input must have 3 or 4 dimensions, not {input.ndim}")
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(f"conv2d: weight must have 4 dimensions, none empty: {list(weight.shape)}")
    if window.groups < 1 or weight.shape[0] % window.groups:
        raise ValueError(
            f"conv2d: groups={window.groups} must divide the {weight.shape[0]} filters"
        )
    if input.shape[-3] != (channels := weight.shape[1] * window.groups):
        raise ValueError(
            f"conv2d: input has {input.shape[-3]} channels, but weight expects {channels}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"conv2d: bias must have shape [{weight.shape[0]}], not {list(bias.shape)}"
        )
    for size in window.result_size(input.shape, weight.shape):
        check_value(size > 0, lambda: "conv2d: weight's window is larger than the padded input")
    for size, sides in zip(input.shape[-2:], (window.padding[2:], window.padding[:2]), strict=True):
        check_value(size > 0, lambda: "conv2d: input's images are empty")
        if window.border == "reflect":
            check_value(
                size > max(sides), lambda: "conv2d: a reflection must be smaller than input"
            )


def _check_stage(prefix: str, stage: Stage, input: Tensor, channels: int) -> None:
    check_activation(stage.activation)
    for name, vector in ((prefix + name, field) for name, field in stage._asdict().items()):
        if isinstance(vector, Tensor):
            check_devices("conv2d", input=input, **{name: vector})
            if vector.dtype not in (torch.float32, torch.promote_types(input.dtype, torch.float32)):
                raise TypeError(f"conv2d: {name} must be float32, not {vector.dtype}")
            if vector.shape != (channels,):
                raise ValueError(
                    f"conv2d: {name} must have shape [{channels}], not {list(vector.shape)}"
                )


def _gives_channels_last(input: Tensor, weight: Tensor, groups: int) -> bool:
    """Whether the result is channels-last. As in torch, it is if either operand is.

    A run on meta tensors, which lists the kernels to build, may need both layouts: Inductor chooses
    its own later, and a run on the CPU does not show which layout the GPU's images will have.
    """
    last = is_channels_last(input) or is_channels_last(weight)
    if not input.is_meta:
        return last
    is_open = assumed().arch or (not last and suits_channels_last(weight.shape, groups))
    return either("channels last", last) if is_open else last


CONV2D = define_public(
    "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[] padding=[0],"
    ' int[2] dilation=1, int groups=1, str padding_mode="zeros",'
    ' Tensor? scale=None, Tensor? shift=None, str activation="x0",'
    ' Tensor? input_scale=None, Tensor? input_shift=None, str input_activation="x0",'
    " bool torch_backward=False, Tensor? mean=None, Tensor? variance=None, float eps=0.0,"
    " Tensor? input_mean=None, Tensor? input_variance=None, float input_eps=0.0) -> Tensor",
    _conv2d,
)
