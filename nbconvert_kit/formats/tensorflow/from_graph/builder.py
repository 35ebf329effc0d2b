"""Collects TensorFlow operators into functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.tensorflow.dtypes import DType
from nbconvert_kit.hub.tensorflow.graph import Callee, Function, Op, constant, placeholder
from nbconvert_kit.hub.tensorflow.op_signatures import attribute_names, output_types
from nbconvert_kit.lowering.graph import Node


class Output(NamedTuple):
    """A tensor of the function that is being written."""

    name: str
    dtype: DType


Size = int | Output


class FunctionBuilder:
    """One function. Those of a model share `names` and `functions`."""

    node: Node
    """The node that is being written."""

    def __init__(self, names: Names, functions: dict[str, Function]) -> None:
        self.names = names
        self.functions = functions
        self.scope = "model"
        self._ops: dict[str, Op] = {}
        self._params: list[str] = []

    def parameter(self, dtype: DType, shape: Iterable[int | None]) -> Output:
        name = self.names.claim("argument")
        self._params.append(name)
        self._ops[name] = placeholder(name, dtype, shape)
        return Output(name, dtype)

    def constant(self, data: object, dtype: DTypeLike | None = None) -> Output:
        array = np.asarray(data, dtype)
        name = self.names.claim(f"{self.scope}/Const")
        self._ops[name] = constant(name, array)
        return Output(name, array.dtype)

    def add_many(self, kind: str, *inputs: Output | ArrayLike, **attrs: object) -> list[Output]:
        """`T` is the first input's type unless it is given. A plain number or list is a constant of that."""
        if "T" in attribute_names(kind) and isinstance(inputs[0], Output):
            attrs.setdefault("T", inputs[0].dtype)
        dtype = attrs.get("T")
        constant_dtype = dtype if isinstance(dtype, np.dtype) else None
        operands = [x if isinstance(x, Output) else self.constant(x, constant_dtype) for x in inputs]
        op = Op(self.names.claim(f"{self.scope}/{kind}"), kind, tuple(x.name for x in operands), attrs)
        self._ops[op.name] = op
        return [Output(op.output(index), np.dtype(dtype)) for index, dtype in enumerate(output_types(op))]

    def add(self, kind: str, *inputs: Output | ArrayLike, **attrs: object) -> Output:
        return self.add_many(kind, *inputs, **attrs)[0]

    def cast(self, x: Output, dtype: DTypeLike) -> Output:
        return x if x.dtype == dtype else self.add("Cast", x, SrcT=x.dtype, DstT=np.dtype(dtype))

    def index(self, size: Size, dtype: DTypeLike = np.int32) -> Output:
        return self.cast(size, dtype) if isinstance(size, Output) else self.constant(size, dtype)

    def vector(self, sizes: Sequence[Size], dtype: DTypeLike = np.int32) -> Output:
        if not any(isinstance(size, Output) for size in sizes):
            return self.constant(sizes, dtype)
        return self.add("Pack", *(self.index(size, dtype) for size in sizes), N=len(sizes))

    def inner(self) -> FunctionBuilder:
        """For a branch or a loop's body."""
        return FunctionBuilder(self.names, self.functions)

    def finish(self, name: str, results: Iterable[Output]) -> Callee:
        callee = Callee(self.names.claim(name))
        result_names = tuple(result.name for result in results)
        self.functions[callee.name] = Function(tuple(self._params), self._ops, result_names)
        return callee
