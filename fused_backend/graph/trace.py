"""What a Dynamo graph computes, as ATen ops on values that never change."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx

from fused_backend._torch import FakeTensorMode, OpOverload, named_arguments, size_hint, tree_leaves
from fused_backend.graph.modes import Modes
from fused_backend.graph.nodes import source_line
from fused_backend.graph.sizes import Size, product


@dataclass(eq=False)
class Step:
    """One node of Dynamo's graph."""

    node: fx.Node
    position: float  # whole, except for a fence between two nodes
    modes: Modes
    reads: list["Value"] = field(default_factory=list)
    makes: list["Value"] = field(default_factory=list)
    saves: set["Storage"] = field(default_factory=set)  # what eager keeps for its backward pass
    skipped: bool = False  # it lies in a transform, or takes a tensor that cannot be read
    pure: bool = False  # may be erased once nothing needs what it makes

    @cached_property
    def source(self) -> str:
        return source_line(self.node)

    def write_to_what_it_saves(self) -> "Step | None":
        """A later op that does so. It changes eager's gradient, or makes backward an error."""
        writes = (x.step for storage in self.saves for x in storage.writes if x.op)
        return next((step for step in writes if step.position > self.position), None)


@dataclass(eq=False)
class Storage:
    local: bool  # allocated by an op that was recorded, so that all its aliases are known
    exposed: bool  # code outside this graph can reach it
    saved: bool = False  # for backward, by an op so far
    elements: int = 0  # of the first tensor in it, by the size hints
    current: list["Value"] = field(default_factory=list)  # made since the last write
    writes: list["Value"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Value:
    """The contents of a tensor between two writes to its storage.

    An in-place op makes a new value, under the name of its functional twin. A value with no `name`
    is opaque: an input, the result of something unknown, or what an alias holds after a write.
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
    tracked: bool = False  # autograd carries a gradient from here back to the arguments
    trained: bool = False  # tracked, and nothing cuts every way from the graph's ends to here
    in_place: bool = False
    holders: list[fx.Node] = field(default_factory=list)  # Dynamo's nodes for this very tensor
    overwritten_by: Step | None = None
    escapes_at: Step | None = None  # the graph's output, or a node that analysis cannot see into
    users: list["Value"] = field(default_factory=list)  # that read its contents, and are needed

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
    def is_returned(self) -> bool:
        return self.escapes_at is not None and self.escapes_at.node.op == "output"

    @property
    def only_user(self) -> "Value | None":
        """The one value that needs this one, if nothing else does."""
        return self.users[0] if len(self.users) == 1 and not self.escapes_at else None

    def cuts(self, argument: "Value") -> bool:
        """Whether a `detach` or `no_grad` keeps this value's gradient from `argument`."""
        return argument.tracked and not self.tracked and self.dtype.is_floating_point

    def needs_copy_for_backward(self, region: Collection["Value"]) -> bool:
        """Whether an op that replaces `region` may keep only a copy of this value for backward.

        What eager does not keep, the program is free to overwrite before backward, even through
        `.data`, which autograd cannot detect. And autograd refuses to keep an inference tensor.
        """
        is_kept = any(x.trained and self.storage in x.step.saves for x in region)
        return self.storage.exposed and not is_kept

    def use_outside(self, region: Collection["Value"]) -> Step | None:
        """Where something that is not in `region` needs this value."""
        return self.escapes_at or next((u.step for u in self.users if u not in region), None)


@dataclass
class Trace:
    module: fx.GraphModule
    fake_mode: FakeTensorMode
    steps: dict[fx.Node, Step]
    values: list[Value]  # those that are needed, each after its inputs
    notes: list[str]  # about the parts that could not be read
    policy: str = "auto"
    is_whole: bool = False  # it is Dynamo's graph, and no body of a higher-order op
    is_recomputed: bool = False  # it lies in a checkpoint, so nothing of it is stored for backward
    why_not_deferred: Callable[[Value], str | None] = lambda _: "they leave a region of the graph"
    claimed: set[Value] = field(default_factory=set)  # by the matches that were accepted so far

    def named(self, *names: str) -> list[Value]:
        return [value for value in self.values if value.name in names]
