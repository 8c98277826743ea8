"""What each family recognises, and when replacing it pays."""

from fused_backend.patterns import boxes, contrastive, conv, gated, hamming

# An earlier family has the first claim on a value.
FAMILIES = (contrastive.FAMILY, boxes.FAMILY, hamming.FAMILY, conv.FAMILY, gated.FAMILY)
