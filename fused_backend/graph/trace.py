"""What a Dynamo graph computes, as ATen ops on immutable values."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx

from fused_backend._torch import FakeTensorMode, OpOverload, named_arguments, size_hint, tree_leaves
from fused_backend.graph.modes import Modes
from fused_backend.graph.nodes import source_line
from fused_backend.graph.sizes import Size, product, same


@dataclass(eq=False)
class Step:
    """One node of Dynamo's graph."""

    node: fx.Node
    position: float  # the node's index; a stream fence between two nodes has a half-integer
    modes: Modes
    reads: list["Value"] = field(default_factory=list)
    makes: list["Value"] = field(default_factory=list)
    saves: set["Storage"] = field(default_factory=set)  # what eager saves for backward here
    skipped: bool = False  # not run: it is in a torch.func transform or has an unreadable tensor
    pure: bool = False  # it has no side effect, so it may be erased if its results are unused

    @cached_property
    def source(self) -> str:
        return source_line(self.node)

    def write_to_what_it_saves(self) -> "Step | None":
        """Returns a later step that writes to a tensor which this one saves for backward.

        Such a write changes eager's gradient, or makes backward raise an error.
        """
        writes = (x.step for storage in self.saves for x in storage.writes if x.op)
        return next((step for step in writes if step.position > self.position), None)


@dataclass(eq=False)
class Storage:
    """The memory that a tensor shares with its views."""

    local: bool  # allocated by an op that was recorded, so that all its aliases are known
    exposed: bool  # code outside this graph can reach it
    saved: bool = False  # an op that was recorded so far has saved it for backward
    shape: tuple[Size, ...] = ()  # of the first tensor in it
    current: list["Value"] = field(default_factory=list)  # the values made since the last write
    writes: list["Value"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Value:
    """The contents of a tensor between two writes to its storage.

    An in-place op makes a new value, which is named after the functional op (`add` for `add_`). A
    value with no `name` is opaque, which means that analysis does not know its formula. That holds
    for an input, the result of an unknown op, and the contents of an alias after a write.
    """

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    storage: Storage
    step: Step
    name: str = ""
    op: OpOverload | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    output: int | None = None  # which of the op's results, if it has several
    # It requires grad, and autograd passes its gradient on to its arguments.
    requires_grad: bool = False
    # It is a view taken under `no_grad`: its tensor reports `requires_grad`, and passes none on.
    claims_gradient: bool = False
    # It is `requires_grad`, and a gradient can reach it from a value that escapes.
    trained: bool = False
    in_place: bool = False
    # Dynamo's nodes whose result is this same tensor.
    holders: list[fx.Node] = field(default_factory=list)
    overwritten_by: Step | None = None
    # The step at which code outside the analysis gets the value: the graph's output, or an opaque
    # node.
    escapes_at: Step | None = None
    users: list["Value"] = field(default_factory=list)  # the live values that are computed from it

    def __repr__(self) -> str:
        return f"<{self.name or 'opaque'} {list(self.shape)} from {self.step.node.name}>"

    def __getitem__(self, parameter: str) -> Any:
        return self._named[parameter]

    def get(self, parameter: str) -> Any:
        return self._named.get(parameter)

    @cached_property
    def _named(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs) if self.op else self.kwargs

    @cached_property
    def inputs(self) -> list["Value"]:
        """The values whose contents this one depends on."""
        if self.name.endswith("_like") or self.name.startswith("new_"):
            return []
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Value)]

    @property
    def origin(self) -> str:
        """The op and its line, as a report names them."""
        name = self.name.strip("_").removesuffix("_forward").replace("to_copy", "a cast")
        return f"{name or 'a write'} at {self.step.source}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel_hint(self) -> int:
        return int(product(map(size_hint, self.shape)))

    @property
    def bytes_hint(self) -> int:
        return self.numel_hint * self.dtype.itemsize

    @property
    def fills_storage(self) -> bool:
        """Whether it has as many elements as its storage, in every call of this graph."""
        return same(product(self.shape), product(self.storage.shape))

    @property
    def is_returned(self) -> bool:
        return self.escapes_at is not None and self.escapes_at.node.op == "output"

    @property
    def only_user(self) -> "Value | None":
        """The value's single user, or None if it has several or escapes."""
        return self.users[0] if len(self.users) == 1 and not self.escapes_at else None

    def cuts(self, argument: "Value") -> bool:
        """Whether a `detach` or `no_grad` stops this value's gradient from reaching `argument`."""
        return argument.requires_grad and not self.requires_grad and self.dtype.is_floating_point

    def needs_copy_for_backward(self, region: Collection["Value"]) -> bool:
        """Whether an op that replaces `region` must copy this value to save it for backward.

        If eager does not save a tensor, the program may overwrite it before backward, even through
        `.data`, which autograd cannot detect. The tensor may also be an inference tensor, which
        autograd refuses to save.
        """
        is_kept = any(x.trained and self.storage in x.step.saves for x in region)
        return self.storage.exposed and not is_kept

    def use_outside(self, region: Collection["Value"]) -> Step | None:
        """Returns a step at which something outside `region` needs this value, if there is one."""
        return self.escapes_at or next((u.step for u in self.users if u not in region), None)


@dataclass
class Trace:
    """The record of one graph, in which the families search for matches."""

    module: fx.GraphModule
    fake_mode: FakeTensorMode
    steps: dict[fx.Node, Step]
    values: list[Value]  # the live values, in topological order
    notes: list[str]  # about the parts that could not be read
    policy: str = "auto"
    is_whole: bool = False  # it is Dynamo's top-level graph, not the body of a higher-order op
    is_recomputed: bool = False  # it is the body of a checkpoint, so it saves nothing for backward
    why_not_deferred: Callable[[Value], str | None] = lambda _: "they leave a region of the graph"
    claimed: set[Value] = field(default_factory=set)  # values that earlier matches have taken

    def named(self, *names: str) -> list[Value]:
        return [value for value in self.values if value.name in names]
