"""A torch.compile backend: `torch.compile(model, backend="fused")` needs no import."""

from fused_backend._explain import explain
from fused_backend._report import Finding, Report
from fused_backend._warn import FusedBackendWarning

__all__ = ["Finding", "FusedBackendWarning", "Report", "explain"]
