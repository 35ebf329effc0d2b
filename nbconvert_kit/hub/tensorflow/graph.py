"""A TensorFlow graph as plain Python values, which are never changed once made.

Tensor "n" is the first output of the operator named n, and "n:1" the second. An operator may itself
be named "n:1", which is how something takes the place of such a tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from sys import intern
from typing import Any

from nbconvert_kit.core.specs import Size
from nbconvert_kit.hub.tensorflow.dtypes import DType
from nbconvert_kit.hub.tensorflow.stored import Stored, Weight

Attributes = Mapping[str, Any]
"""An operator's settings, as `attributes.read_attribute` gives them. Each kind has its own types."""

SAVED_VALUE = "_saved_value"
"""The attribute in which a variable holds its value from the checkpoint."""
SHARED_STATE = "_shared_state"
"""The attribute of a variable that is state of several signatures, with the same value in each."""
VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
SWITCHES = frozenset({"Switch", "RefSwitch"})
MERGES = frozenset({"Merge", "RefMerge"})
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
IFS = frozenset({"If", "StatelessIf"})
WHILES = frozenset({"While", "StatelessWhile"})
COPIES = frozenset(
    {"Identity", "RefIdentity", "StopGradient", "PreventGradient", "Snapshot", "ReadVariableOp"}
    | {"CheckNumerics", "CheckNumericsV2", "EnsureShape", "GuaranteeConst", "DeepCopy", "Print"}
    | {"PlaceholderWithDefault"}
)
"""Operators whose result is their first input."""


@dataclass(frozen=True)
class Shape:
    """The value of a shape attribute. None is a free size, or an unknown rank."""

    sizes: tuple[int | None, ...] | None

    @classmethod
    def of(cls, shape: Iterable[object] | None) -> Shape:
        """Whatever is no number is a free size."""
        return cls(
            None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
        )


@dataclass(frozen=True)
class Callee:
    """The value of an attribute that names a function."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str
    kind: str
    inputs: tuple[str, ...] = ()
    attrs: Attributes = field(default_factory=dict)
    controls: tuple[str, ...] = ()

    @property
    def weight(self) -> Any:
        """The value of a constant or a variable, as an array or a Stored; otherwise None."""
        return self.attrs.get("value" if self.kind == "Const" else SAVED_VALUE)

    def output(self, index: int) -> str:
        return f"{self.name}:{index}" if index else self.name

    def with_attrs(self, **attrs: object) -> Op:
        """None removes an attribute."""
        merged = {**self.attrs, **attrs}
        return replace(self, attrs={key: value for key, value in merged.items() if value is not None})

    @property
    def callees(self) -> list[str]:
        found: list[str] = []
        for value in self.attrs.values():
            if isinstance(value, Callee):
                found.append(value.name)
            elif isinstance(value, list) and value and isinstance(value[0], Callee):
                found += (callee.name for callee in value)
        return found


def constant(name: str, value: Weight, controls: tuple[str, ...] = ()) -> Op:
    return Op(name, "Const", (), {"dtype": value.dtype, "value": value}, controls)


def variable(name: str, value: Weight) -> Op:
    attrs = {"dtype": value.dtype, "shape": Shape(value.shape), "shared_name": name, SAVED_VALUE: value}
    return Op(name, "VarHandleOp", (), attrs)


def placeholder(name: str, dtype: DType | None, shape: Iterable[Size] | None = None) -> Op:
    return Op(name, "Placeholder", (), {"dtype": dtype, "shape": Shape.of(shape)})


def identity(name: str, tensor: str, dtype: DType | None, controls: tuple[str, ...] = ()) -> Op:
    return Op(name, "Identity", (tensor,), {"T": dtype}, controls)


def output_name(op_name: str, index: int) -> str:
    return f"{op_name}:{index}" if index else op_name


def tensor_name(text: str) -> str:
    """A GraphDef's name for a tensor as it is spelled here. Interned names make walking a graph faster."""
    return intern(text.removesuffix(":0"))


def fresh(stem: str, taken: Collection[str]) -> str:
    """`stem`, or the like of it that is not taken."""
    name, count = stem, len(taken)
    while name in taken:
        name, count = f"{stem}_{count}", count + 1
    return name


@dataclass(frozen=True, eq=False)
class Function:
    """`params` are placeholders among `ops`; `targets` run although no result needs them."""

    params: tuple[str, ...]
    ops: Mapping[str, Op]
    results: tuple[str, ...]
    targets: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """Inputs may name operators that are missing. `producer` is the GraphDef version, if there is one."""

    ops: Mapping[str, Op]
    functions: Mapping[str, Function] = field(default_factory=dict)
    producer: int | None = None

    def __reduce__(self) -> tuple[type[Graph], tuple[object, ...]]:
        """Leaves out all that is cached."""
        return Graph, (self.ops, self.functions, self.producer)

    def locate(self, tensor: str) -> tuple[str, int]:
        """The operator's name, and which of its outputs the tensor is."""
        if tensor not in self.ops:
            name, colon, index = tensor.rpartition(":")
            if colon and index.isdecimal():
                return name, int(index)
        return tensor, 0

    def source(self, tensor: str) -> Op:
        """The operator that makes the tensor; one of kind "Missing" if there is none."""
        op = self.ops.get(tensor)
        if op is None:
            name = self.locate(tensor)[0]
            return self.ops.get(name) or Op(name, "Missing")
        return op

    def has(self, tensor: str) -> bool:
        """Whether the operator that makes the tensor is here."""
        return self.locate(tensor)[0] in self.ops

    def behind(self, tensor: str, kinds: Collection[str] = COPIES) -> str:
        """The tensor that this one is a copy of."""
        for _ in self.ops:  # a damaged graph can have a cycle
            op = self.source(tensor)
            if op.kind not in kinds or not op.inputs:
                break
            tensor = op.inputs[0]
        return tensor

    def parents(self, op: Op) -> list[str]:
        """The names of the operators that make its inputs."""
        return [tensor if tensor in self.ops else self.locate(tensor)[0] for tensor in op.inputs]

    @cached_property
    def readers(self) -> Mapping[str, list[Op]]:
        """For each tensor, the operators that take it."""
        found = defaultdict(list)
        for op in self.ops.values():
            for tensor in op.inputs:
                found[tensor].append(op)
        return dict(found)

    @cached_property
    def _children(self) -> Mapping[str, list[Op]]:
        found = defaultdict(list)
        for op in self.ops.values():
            for parent in self.parents(op):
                found[parent].append(op)
        return found

    @cached_property
    def order(self) -> list[Op]:
        """Every operator after its inputs, the back edges of loops aside."""
        ops, ordered = self.ops, []
        done: set[str] = set()
        for root in ops.values():
            stack = [(root, False)]
            while stack:
                op, is_ready = stack.pop()
                if is_ready:
                    ordered.append(op)
                elif op.name not in done:
                    done.add(op.name)
                    stack.append((op, True))
                    if op.controls or not done.issuperset(op.inputs):
                        before = (ops.get(name) for name in (*op.controls, *reversed(self.parents(op))))
                        for parent in before:
                            if parent and parent.kind != "NextIteration":
                                stack.append((parent, False))
        return ordered

    def needed(
        self, tensors: Iterable[str], *, controls: bool = True, stop: Callable[[Op], bool] | None = None
    ) -> set[str]:
        """The names of the operators that the tensors depend on, missing ones included."""
        ops, stack = self.ops, list(tensors)
        found: set[str] = set()
        while stack:
            name = stack.pop()
            if name in found:
                continue
            op = ops.get(name)
            if op is None and self.locate(name)[0] != name:  # a later output of some operator
                stack.append(self.locate(name)[0])
                continue
            found.add(name)
            if op and not (stop and stop(op)):
                stack += op.inputs
                stack += op.controls if controls else ()
        return found

    def downstream(self, tensors: Iterable[str], stop: Callable[[Op], bool] | None = None) -> set[str]:
        """The names of the operators that take data from the tensors, by way of none that `stop` picks."""
        found: set[str] = set()
        stack = [op for tensor in tensors for op in self.readers.get(tensor, ())]
        while stack:
            op = stack.pop()
            if op.name not in found and not (stop and stop(op)):
                found.add(op.name)
                stack += self._children.get(op.name, ())
        return found

    def of_kind(self, kinds: Collection[str]) -> list[Op]:
        return [op for op in self.ops.values() if op.kind in kinds]

    def having(self, ops: Iterable[Op]) -> Graph:
        """A graph of just these operators."""
        return Graph({op.name: op for op in ops}, self.functions, self.producer)

    def changed(self, ops: Iterable[Op]) -> Graph:
        """With these operators added, or in place of their namesakes."""
        new = {op.name: op for op in ops}
        return Graph({**self.ops, **new}, self.functions, self.producer) if new else self

    def part(self, names: Collection[str]) -> Graph:
        kept = {name: op for name, op in self.ops.items() if name in names}
        return self if len(kept) == len(self.ops) else Graph(kept, self.functions, self.producer)

    def pruned(self, tensors: Iterable[str]) -> Graph:
        """What the tensors need. It is remembered, since nearly every finding and repair asks the same."""
        roots = [self.source(tensor) for tensor in tensors]
        computed = frozenset(op.name for op in roots if op.inputs or op.controls)
        last = self._last_pruning
        if computed != last.roots:
            part = self.part(self.needed(computed))
            last.roots, last.result = computed, part
            part._last_pruning.roots, part._last_pruning.result = computed, None
        part = last.result or self
        unconnected = [op.name for op in roots if op.name not in part.ops and op.name in self.ops]
        return self.part({*part.ops, *unconnected}) if unconnected else part

    @cached_property
    def _last_pruning(self) -> _Pruning:
        return _Pruning()

    def renamed(self, old: str, new: str) -> Graph:
        def rename(tensor: str) -> str:
            name, index = self.locate(tensor)
            return output_name(new, index) if name == old else tensor

        def mentions(op: Op) -> bool:
            return op.name == old or old in self.parents(op) or old in op.controls

        return self.having(rewired(op, rename) if mentions(op) else op for op in self.ops.values())

    def body(self, function: Function) -> Graph:
        return Graph(function.ops, self.functions, self.producer)

    @cached_property
    def called(self) -> Mapping[str, Function]:
        """The functions that are in use, at any depth."""
        found: dict[str, Function] = {}
        stack = list(self.ops.values()) if self.functions else []
        while stack:
            for name in stack.pop().callees:
                if name not in found and name in self.functions:
                    found[name] = self.functions[name]
                    stack += found[name].ops.values()
        return found

    def bodies(self) -> list[Graph]:
        """This graph, and those of the functions that are in use."""
        return [self, *map(self.body, self.called.values())]

    def all_ops(self) -> Iterator[Op]:
        return (op for body in self.bodies() for op in body.ops.values())

    def verify_weights(self) -> None:
        for op in self.all_ops():
            if isinstance(op.weight, Stored):
                op.weight.verify()

    def everywhere(self, rewrite: Callable[[Graph], Graph]) -> Graph:
        """Rewrite this graph and the body of each function. The rewrite must keep what results name."""
        functions = {}
        for name, function in self.called.items():
            body = rewrite(self.body(function))
            targets = tuple(target for target in function.targets if target in body.ops)
            ops = body.pruned([*function.params, *function.results, *targets]).ops
            functions[name] = Function(function.params, ops, function.results, targets)
        return Graph(rewrite(self).ops, functions, self.producer) if self.functions else rewrite(self)


@dataclass
class _Pruning:
    roots: frozenset[str] | None = None
    result: Graph | None = None
    """None stands for the graph itself, which must not refer to itself: its files go when it does."""


def rewired(op: Op, rename: Callable[[str], str]) -> Op:
    """The operator with its own name, and every name that it refers to, passed through `rename`."""
    return Op(
        rename(op.name), op.kind, tuple(map(rename, op.inputs)), op.attrs, tuple(map(rename, op.controls))
    )
