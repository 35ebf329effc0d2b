"""`nk.rewrite`: the user's own definition of an ONNX operator, in terms of others."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.editor import Editor
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.named_fix import Named
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.specs import Size
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.hub import operators
from nbconvert_kit.hub.draft import Draft
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.operators import REWRITES, key_of
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.topology import refill, title
from nbconvert_kit.hub.values import AttributeValue, attribute_of, attributes_of

Function = TypeVar("Function", bound=Callable[..., object])


def rewrite(op: str, *, domain: str = "") -> Callable[[Function], Function]:
    """Register a function `(op, *inputs, **attributes)` that builds this operator out of standard ones.

    From then on, `patch` and `convert` apply it to every ONNX model that has the operator, and
    `convert` to the ONNX form of any other source.
    """
    if not isinstance(op, str) or not isinstance(domain, str):
        raise ModelError('Name the operator, as in @nk.rewrite("Swish", domain="com.acme").')

    def register(function: Function) -> Function:
        if not callable(function):
            raise ModelError(f"nk.rewrite decorates a function, not {function!r}.")
        REWRITES[operators.plain(domain), op] = function
        return function

    return register


@dataclass(frozen=True, repr=False, eq=False)
class ExpandOperator(Named):
    """Holds only the operator's name, so that a Model with it in its history still pickles."""

    op: str
    domain: str = ""
    is_repeatable: ClassVar[bool] = False

    @property
    def description(self) -> str:
        return f"write {self.op} out as registered with nk.rewrite"

    @property
    def notes(self) -> tuple[str, ...]:
        if operators.is_known(self.domain, self.op):
            return ()
        return (f"No runtime here has {self.op}, so checks take your definition of it on trust.",)

    def apply(self, file: ModelFile, editor: Editor[ModelFile]) -> ModelFile:
        key = self.domain, self.op
        if not all(isinstance(name, str) for name in key):
            raise ModelError(f"{self.code} takes the names of an operator and its domain, as text.")
        if key not in REWRITES or not isinstance(file, OnnxFile):
            raise ModelError(f"{self.code} needs an ONNX model, and a function registered with nk.rewrite.")
        draft = Draft(file)
        for graph, node in draft.nodes():
            if key_of(node) == key:
                _expand(draft, graph, node)
        is_domain_used = any(node.domain == self.domain for _, node in draft.nodes())
        if self.domain and not is_domain_used and not draft.model.functions:
            imports = draft.model.opset_import
            refill(imports, [entry for entry in imports if entry.domain != self.domain])
        return draft.finish()


@dataclass(frozen=True)
class Tensor:
    """What a rewrite works on. Its type and shape are None where they are not known."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[Size, ...] | None = None


class Operators:
    """Has every ONNX operator as a method, in the model's own `opset`."""

    def __init__(self, draft: Draft, graph: GraphProto, replaced: NodeProto, float_type: DTypeLike) -> None:
        self._draft = draft
        self._graph = graph
        self._replaced = replaced
        self._float_type = float_type
        self.opset = draft.opset

    def __getattr__(self, op: str) -> Callable[..., Tensor | tuple[Tensor, ...]]:
        if op.startswith("_"):
            raise AttributeError(op)
        if ("", op) == key_of(self._replaced):
            raise ModelError(f"The rewrite of {op} can't use {op} itself.")
        if op not in operators.STANDARD:
            resolve(op, sorted(operators.STANDARD), "standard operator")
        return partial(self._add, op)

    def _add(
        self, op: str, *inputs: object, outputs: int = 1, **attributes: AttributeValue
    ) -> Tensor | tuple[Tensor, ...]:
        names = [self._draft.names.fresh(f"{title(self._replaced)}/{op}") for _ in range(outputs)]
        node = self._graph.node.add(op_type=op, input=[self.name_of(value) for value in inputs], output=names)
        for key, value in attributes.items():
            stored = self._draft.weights.tensor(key, value) if isinstance(value, np.ndarray) else value
            node.attribute.append(attribute_of(key, stored))
        return Tensor(names[0]) if outputs == 1 else tuple(map(Tensor, names))

    def name_of(self, value: object) -> str:
        if value is None:
            return ""
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value)
        is_plain_float = array.dtype == float and not isinstance(value, np.ndarray | np.generic)
        return self._draft.constant(array.astype(self._float_type) if is_plain_float else array)


def _tensor(file: OnnxFile, name: str) -> Tensor:
    spec = file.tensor_specs.get(name)
    return Tensor(name, spec.dtype, spec.shape) if spec else Tensor(name)


def _expand(draft: Draft, graph: GraphProto, node: NodeProto) -> None:
    function = REWRITES[key_of(node)]
    inputs = [_tensor(draft.file, name) if name else None for name in node.input]
    attributes = attributes_of(node, draft.file.array)
    dtypes = (tensor.dtype for tensor in inputs if tensor and tensor.dtype is not None)
    float_type = next((dtype for dtype in dtypes if dtype.kind == "f"), np.dtype(np.float32))
    op = Operators(draft, graph, node, float_type)
    try:
        inspect.signature(function).bind(op, *inputs, **attributes)
    except TypeError as error:
        raise ModelError(
            f"The rewrite of {node.op_type} doesn't fit {title(node)}, which has "
            f"{counted(len(inputs), 'input')} and attributes {listed(attributes, 12) or '(none)'}: {error}."
        ) from None
    returned = function(op, *inputs, **attributes)
    results: Sequence[object] = returned if isinstance(returned, tuple) else [returned]
    if returned is None or any(node.output[len(results) :]):
        raise ModelError(f"The rewrite of {node.op_type} must return {counted(len(node.output), 'tensor')}.")
    for name, result in zip(node.output, results, strict=False):
        if name:
            draft.add(graph, "Identity", op.name_of(result), output=name)
    node.Clear()  # with no outputs left, it is pruned
