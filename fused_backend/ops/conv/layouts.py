"""Lets the ops follow Inductor's choice of layout, so that no copy appears around them."""

import functools
from typing import Any

from torch import fx

from fused_backend import _inductor
from fused_backend._inductor import Operand
from fused_backend.ops.conv import norm_op, normed_layer
from fused_backend.ops.conv.depthwise import interleaves_filters
from fused_backend.ops.conv.raw import (
    FILTER_GRADIENTS,
    FORWARD,
    INPUT_GRADIENT,
    STEM_GRADIENT,
    WITH_STATISTICS,
)
from fused_backend.ops.conv.window import LEAST_LAST_CHANNELS, is_channels_last

_ORDERS = {False: (0, 1, 2, 3), True: (0, 2, 3, 1)}
_TAPS_OUTERMOST = (1, 2, 3, 0)


@functools.cache
def register() -> None:
    _inductor.constrain(FORWARD, _forward)
    _inductor.constrain(WITH_STATISTICS, _forward)
    _inductor.constrain(INPUT_GRADIENT, _input_gradient)
    _inductor.constrain(FILTER_GRADIENTS, _filter_gradients)
    _inductor.constrain(STEM_GRADIENT, _stem_gradient)
    # `IMAGES` gives the number of an op's leading arguments that are images. Some may be None.
    for op, images in (*norm_op.IMAGES.items(), *normed_layer.IMAGES.items()):
        _inductor.constrain(op, functools.partial(_like_the_first, images))


def _is_depthwise(weight: Operand, groups: int) -> bool:
    return bool(weight.get_size()[0] == groups and weight.get_size()[1] == 1)


def _depthwise_layout(in_eager: bool, channels: int, *images: Operand) -> bool:
    """Whether a depthwise op runs channels-last. Its result has the layout of its input images.

    `in_eager` says whether it does in eager mode.
    """
    settled = {_inductor.settled_channels_last(x) for x in images} - {None}
    if settled:
        return in_eager or True in settled
    return in_eager or (_inductor.is_graph_channels_last() and channels >= LEAST_LAST_CHANNELS)


def _depthwise_filters(weight: Operand, last: bool) -> Operand:
    rows, columns = weight.get_size()[2:]  # static, since the match has guarded on them
    interleaved = interleaves_filters(last, int(rows * columns))
    return _inductor.dense_in_order(weight, _TAPS_OUTERMOST if interleaved else _ORDERS[False])


def _forward(node: fx.Node, input: Operand, weight: Operand, *others: Any) -> list[Any]:
    bias, stride, padding, dilation, groups, border, last, *stages = others
    if _is_depthwise(weight, groups):
        last = _depthwise_layout(last, groups, input)
        input = _inductor.dense_in_order(input, _ORDERS[last])
        weight = _depthwise_filters(weight, last)
    else:  # the other kernels read any strides
        is_normalised = node.target is WITH_STATISTICS
        last = last or (groups == 1 and (is_normalised or _inductor.feeds_channels_last(node)))
        if _inductor.settled_channels_last(input) is None:
            eager = node.all_input_nodes[0].meta["val"]
            input = _inductor.dense_in_order(input, _ORDERS[is_channels_last(eager)])
    return [input, weight, bias, stride, padding, dilation, groups, border, last, *stages]


def _input_gradient(
    node: fx.Node, grad: Operand, input: Operand, weight: Operand, *others: Any
) -> list[Any]:
    stride, padding, dilation, groups, border, last = others
    if _is_depthwise(weight, groups):
        last = _depthwise_layout(last, groups, grad, input)
        weight = _depthwise_filters(weight, last)
    grad = _inductor.dense_in_order(grad, _ORDERS[last])
    return [grad, input, weight, stride, padding, dilation, groups, border, last]


def _filter_gradients(
    node: fx.Node, grad: Operand, input: Operand, weight: Operand, *others: Any
) -> list[Any]:
    stride, padding, dilation, groups, border, last = others
    if _is_depthwise(weight, groups):
        last = _depthwise_layout(last, groups, grad, input)
    grad, input = (_inductor.dense_in_order(x, _ORDERS[last]) for x in (grad, input))
    return [grad, input, weight, stride, padding, dilation, groups, border, last]


def _stem_gradient(node: fx.Node, grad: Operand, *others: Any) -> list[Any]:
    return [_inductor.dense_in_order(grad, _ORDERS[True]), *others]


def _like_the_first(count: int, node: fx.Node, first: Operand, *others: Any) -> list[Any]:
    """Gives the first `count` arguments the layout of the first, which the results inherit too."""
    if (last := _inductor.settled_channels_last(first)) is None:
        last = (
            is_channels_last(node.all_input_nodes[0].meta["val"])
            or _inductor.is_graph_channels_last()
        )
    images = (first, *others[: count - 1])
    dense = [None if x is None else _inductor.dense_in_order(x, _ORDERS[last]) for x in images]
    return [*dense, *others[count - 1 :]]
