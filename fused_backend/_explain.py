"""`explain`: what the backend would do with a program."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn

from fused_backend._options import Options, split_options
from fused_backend._report import Report
from fused_backend._state import SavedState
from fused_backend._torch import uncompiled, unlimited_recompiles

_running: ContextVar[tuple[dict[int, Report], SavedState]] = ContextVar("explain")


def explain(
    fn: Callable[..., Any], /, *args: Any, options: dict[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Calls `fn(*args, **kwargs)` once, and reports what `backend="fused"` makes of it.

    The call runs eagerly, and builds only the kernels that the policy times. Tensors that it
    writes, their gradients and the random state are restored afterwards.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function or a module, not {type(fn).__name__}")
    fn, reports, state = uncompiled(fn), dict[int, Report](), SavedState()
    compiled = torch.compile(fn, backend=_reporter(split_options(options)[0]))
    with ExitStack() as stack:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.enter_context(unlimited_recompiles())
        stack.callback(_running.reset, _running.set((reports, state)))
        stack.callback(state.restore)
        state.save([*_surroundings(fn), args, kwargs])
        compiled(*args, **kwargs)
    whole = Report()
    for report in reports.values():
        whole.extend(report)
    return whole


@functools.cache
def _reporter(options: Options) -> Callable[..., Any]:
    """Returns a backend that analyses each graph, and then runs it unchanged.

    There is one backend for each set of options, because Dynamo caches only a few compilations of a
    function. A graph hands in its report when it runs, not when it is compiled, so that graphs from
    Dynamo's cache are reported too.
    """

    def report_on(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from fused_backend._rewrite import Rewrite

        with Rewrite(options, explains=True) as rewrite:
            rewrite.stage(module)
            report = rewrite.report()

        def run(*args: Any) -> Any:
            reports, state = _running.get()
            reports[id(report)] = report
            state.save(args)
            return module(*args)

        return run

    return report_on


def _surroundings(fn: Callable[..., Any]) -> Iterator[Any]:
    """Yields what a call may modify: `fn`, its `self`, and the modules and tensors it names."""
    yield fn
    yield getattr(fn, "__self__", None)
    if inspect.isfunction(fn):
        values = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                values.append(cell.cell_contents)
        yield from (value for value in values if isinstance(value, nn.Module | Tensor))
