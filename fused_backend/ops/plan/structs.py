"""Tensors as the structs of csrc/common."""

from torch import Tensor

from fused_backend.ops.plan.steps import Struct


def matrix(planes: Tensor | None) -> Struct:
    """A `Matrix`, of a tensor of shape [planes, rows, columns]."""
    if planes is None:
        return dict(data=None, rows=0, columns=0, stride=0, plane_stride=0)
    (_, rows, columns), (plane_stride, stride, _) = planes.shape, planes.stride()
    return dict(data=planes, rows=rows, columns=columns, stride=stride, plane_stride=plane_stride)
