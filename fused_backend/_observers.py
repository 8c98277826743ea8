"""Sends the report of each compiled graph to the log and to any listeners."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fused_backend._report import Report

log = logging.getLogger("fused_backend")

_listeners: list[Report] = []


def is_observed() -> bool:
    return bool(_listeners) or log.isEnabledFor(logging.INFO)


def publish(report: Report) -> None:
    for line in (*report.matches, *report.notes):
        log.info("%s", line)
    for listener in _listeners:
        listener.extend(report)


@contextmanager
def listening() -> Iterator[Report]:
    """Yields a report that collects the findings of every graph compiled inside the block."""
    _listeners.append(report := Report())
    try:
        yield report
    finally:
        _listeners[:] = [other for other in _listeners if other is not report]
