"""Warnings that are given once per process, however many graphs have the same problem."""

import warnings

_given: set[str] = set()


class FusedBackendWarning(UserWarning):
    """The program runs through Inductor where it could have run on the fused kernels."""


def warn_once(topic: str, message: str) -> None:
    if topic not in _given:
        warnings.warn(f"fused-backend: {message}", FusedBackendWarning, stacklevel=2)
        _given.add(topic)
