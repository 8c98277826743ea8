"""Box overlaps: a formula of boxes, weights and scalars, such as an IoU loss."""

from fused_backend.ops.boxes.public import box_best, box_overlap

__all__ = ["box_best", "box_overlap"]
