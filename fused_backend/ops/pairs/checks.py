"""Whether the op's tensors fit their roles. The kernels would read past the end of a short one."""

from collections.abc import Sequence

from torch import Tensor

from fused_backend.ops._library import check_devices, check_floats, check_shape
from fused_backend.ops.pairs.job import TENSORS, Job

_OP = "_reduce_pairs"


def check_tensors(job: Job, tensors: Sequence[Tensor], a_is_b: bool) -> None:
    if len(tensors) != (count := sum(TENSORS[role] for role in job.roles)):
        raise ValueError(f"{_OP}: the roles {job.roles!r} take {count} tensors, not {len(tensors)}")
    check_devices(_OP, **{f"tensor {number}": x for number, x in enumerate(tensors)})
    given = job.bind(tensors)
    check_floats(_OP, None, a=given.a)
    m, n = given.shape
    if a_is_b:
        check_shape(f"{_OP}: b, which is a,", given.tensors[job.scores[0]][1], given.a.shape)
    for x, (first, *others) in given.tensors.items():
        name, role = f"{_OP}: x{x.payload.operand}", job.inputs[x]
        if role == "z":
            if {first.dtype, others[0].dtype} != {given.a.dtype}:
                raise TypeError(f"{_OP}: the operands of all scores must have one dtype")
            check_shape(f"{name}'s a", first, (m, first.shape[-1]))
            check_shape(f"{name}'s b", others[0], (n, first.shape[-1]))
        else:
            shapes = dict(r=(m,), c=(n,), s=(), t=(m, n), k=(m, *first.shape[-1:]))
            check_shape(name, first, shapes[role])
