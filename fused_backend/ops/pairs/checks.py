"""Checks that the op's tensors fit their roles. The kernels would read past a short one's end."""

from collections.abc import Sequence

from torch import Tensor

from fused_backend.ops._checks import check_devices, check_floats, check_shape
from fused_backend.ops.pairs.job import TENSORS, Job


def check_tensors(op: str, job: Job, tensors: Sequence[Tensor], a_is_b: bool = False) -> None:
    if len(tensors) != (count := sum(TENSORS[role] for role in job.roles)):
        raise ValueError(f"{op}: the roles {job.roles!r} take {count} tensors, not {len(tensors)}")
    check_devices(op, **{f"tensor {number}": x for number, x in enumerate(tensors)})
    given = job.bind(tensors)
    check_floats(op, None, a=given.a)
    m, n = given.shape
    if a_is_b:
        check_shape(f"{op}: b, which is a,", given.tensors[job.scores[0]][1], given.a.shape)
    for x, (first, *others) in given.tensors.items():
        name, role = f"{op}: x{x.payload.operand}", job.inputs[x]
        if role == "z":
            if {first.dtype, others[0].dtype} != {given.a.dtype}:
                raise TypeError(f"{op}: the operands of all scores must have one dtype")
            check_shape(f"{name}'s a", first, (m, first.shape[-1]))
            check_shape(f"{name}'s b", others[0], (n, first.shape[-1]))
        else:
            shapes = dict(r=(m,), c=(n,), s=(), t=(m, n), k=(m, *first.shape[-1:]))
            check_shape(name, first, shapes[role])
