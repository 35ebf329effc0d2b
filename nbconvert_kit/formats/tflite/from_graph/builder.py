"""Collects the tensors, buffers and operators of a TFLite model."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.table import Table
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats.tflite.from_graph.gpu_merging import merged_readers
from nbconvert_kit.formats.tflite.from_graph.in_place import Wiring, overwritten_operands
from nbconvert_kit.formats.tflite.schema import TENSOR_TYPES, OperatorCodes, SchemaObject, fb
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.lowering.graph import FLOAT, INT, INT32_MAX, Dtype, Graph, Node, Value
from nbconvert_kit.lowering.passes.duplicates import view_of
from nbconvert_kit.lowering.rebuild import as_list, interpret

INT32, UINT64 = np.dtype("int32"), np.dtype("uint64")
_SHARED_BYTES = 64
"""Unnamed constants up to this size, such as axes and shapes, are stored once."""

WRITERS = Table()
"""For each core operator, `write(builder, *inputs, **attributes)`, which returns its results."""
writes = WRITERS.entry


@dataclass(frozen=True)
class FreeSize:
    """`example` is the number that the file stores for it."""

    example: int = 1


Shape = Sequence[int | FreeSize]


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


def stored_size(size: int | FreeSize) -> int:
    return size if isinstance(size, int) else size.example


def declared_sizes(shape: Shape) -> list[int]:
    """With -1 for each free size."""
    return [size if isinstance(size, int) else -1 for size in shape]


@dataclass(eq=False)
class NewTensor:
    """A tensor that is being written. It gets its place in the file when an operator first uses it."""

    dtype: Dtype
    shape: Shape
    name: str
    data: Array | None = None
    origin: Origin | None = None
    layer: str | None = None
    producer: str | None = None
    producer_options: SchemaObject = None


Sizes = Sequence[int | NewTensor]
"""Fixed sizes, and scalars that hold free ones."""


class FileBuilder:
    """What all subgraphs share. `example_shapes` has an entry for each value with a free size.

    A file for a `device` holds wide integers in int32.
    """

    def __init__(
        self,
        interface_names: Sequence[str],
        example_shapes: Mapping[Value, Sequence[int]],
        device: str | None = None,
    ) -> None:
        self.device = device
        self.may_run_on_gpu = device in (None, "gpu")
        """Such a file is opened by LiteRT itself, and not by an NPU's compiler or a microcontroller."""
        self.codes = OperatorCodes()
        self.model = fb.ModelT(
            version=3,
            description="nbconvert-kit",
            operatorCodes=self.codes.codes,
            subgraphs=[],
            buffers=[fb.BufferT()],
        )
        self.names = Names(interface_names)
        self.origins: dict[str, Origin] = {}
        self.layers: dict[str, str] = {}
        """For the name of each computed tensor, the source's layer that it was written for."""
        self._example_shapes = example_shapes
        self._buffers: dict[Hashable, int] = {}

    def buffer(self, data: Array) -> int:
        """Tied weights share one, across subgraphs too."""
        index = self._buffers.setdefault(view_of(data), len(self.model.buffers))
        if index == len(self.model.buffers):
            self.model.buffers.append(fb.BufferT(data=data))
        return index

    def held(self, dtype: Dtype) -> Dtype:
        """The type that the file holds such numbers in."""
        is_wide_integer = dtype.kind in "iu" and dtype.itemsize >= INT32.itemsize
        return INT32 if self.device and is_wide_integer else dtype

    def type_of(self, value: Value) -> tuple[Dtype, Shape]:
        return self.held(value.dtype), self.shape(value)

    def shape(self, value: Value) -> Shape:
        if value.is_static:
            return value.shape
        pairs = zip(value.known_shape, self._example_shapes[value], strict=True)
        return [FreeSize(example) if size is None else size for size, example in pairs]


class GraphBuilder:
    """One subgraph. While a node is being written, it is `node`."""

    node: Node

    def __init__(self, file: FileBuilder, inputs: Sequence[Value]) -> None:
        self.file = file
        self.index = len(file.model.subgraphs)
        self.table = fb.SubGraphT(name=f"body_{self.index}" if self.index else "main", operators=[])
        file.model.subgraphs.append(self.table)
        self._indices: dict[NewTensor, int] = {}
        self._shared: dict[Hashable, NewTensor] = {}
        self._readers: dict[Value, list[Node | None]] = {}
        self._merged_readers: dict[Value, Node] = {}
        self._layer = "input"
        self.inputs = [NewTensor(*file.type_of(value), "input") for value in inputs]
        self.table.inputs = [self._index(tensor) for tensor in self.inputs]

    def write(self, graph: Graph) -> list[NewTensor]:
        self._readers = graph.readers()
        if self.file.may_run_on_gpu:
            self._merged_readers = merged_readers(graph, self._readers)
        results = interpret(graph, self.inputs[: len(graph.inputs)], self._load, self._emit)
        return [self._as_read(*output, reader=None) for output in zip(results, graph.outputs, strict=True)]

    def _as_read(self, tensor: NewTensor, value: Value, reader: Node | None) -> NewTensor:
        """The tensor, or a copy if the GPU could lose it by merging its maker with another reader."""
        if self._merged_readers.get(value, reader) is reader:
            return tensor
        if ("copy", tensor) not in self._shared:
            self._shared["copy", tensor] = self.copy(tensor)
        return self._shared["copy", tensor]

    def _load(self, value: Value) -> NewTensor:
        assert value.data is not None
        return self.constant(self._as_held(value.data), name=value.weight)

    def _as_held(self, data: Array) -> Array:
        if self.file.held(data.dtype) == data.dtype:
            return data
        lowest = max(np.iinfo(INT32).min, np.iinfo(data.dtype).min)
        return np.clip(data, lowest, INT32_MAX).astype(INT32)  # exporters write "no limit" as a huge number

    def _emit(self, node: Node, *inputs: NewTensor | None, **attributes: object) -> list[NewTensor]:
        self.node, self._layer = node, node.name
        pairs = zip(inputs, node.inputs, strict=True)
        operands = [tensor and self._as_read(tensor, value, node) for tensor, value in pairs]
        results = as_list(WRITERS[node.op](self, *operands, **attributes))
        for tensor, value in zip(results, node.outputs, strict=True):
            if tensor.data is None and value.origin:
                tensor.origin = value.origin
        return results

    def has_one_reader(self, value: Value) -> bool:
        return len(self._readers[value]) == 1

    @property
    def result_shape(self) -> Shape:
        return self.file.shape(self.node.output)

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> NewTensor:
        array = np.asarray(data, dtype)
        tensor = NewTensor(array.dtype, array.shape, name or f"{self._layer}/constant", array)
        if name or array.nbytes > _SHARED_BYTES:
            return tensor
        return self._shared.setdefault((array.dtype, array.shape, array.tobytes()), tensor)

    def add_many(
        self,
        op: str,
        inputs: Sequence[NewTensor | None],
        types: Sequence[tuple[Dtype, Shape]],
        options: SchemaObject = None,
    ) -> list[NewTensor]:
        name = f"{self._layer}/{op.lower()}"
        results = [
            NewTensor(dtype, shape, name, layer=self._layer, producer=op, producer_options=options)
            for dtype, shape in types
        ]
        operator = fb.OperatorT(opcodeIndex=self.file.codes.builtin(op))
        operator.inputs = [-1 if tensor is None else self._index(tensor) for tensor in inputs]
        operator.outputs = [self._index(tensor) for tensor in results]
        if options is not None:
            operator.builtinOptionsType = getattr(fb.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self.table.operators.append(operator)
        return results

    def add(
        self,
        op: str,
        inputs: Sequence[NewTensor | None],
        options: SchemaObject = None,
        *,
        dtype: Dtype | None = None,
        shape: Shape | None = None,
    ) -> NewTensor:
        """The result has the first input's dtype and the current node's shape, unless they are given."""
        assert inputs[0]
        result_type = (dtype or inputs[0].dtype, self.result_shape if shape is None else shape)
        return self.add_many(op, inputs, [result_type], options)[0]

    def cast(self, x: NewTensor, dtype: Dtype) -> NewTensor:
        """CAST has no uint64, which goes through the int64 of the same bits."""
        dtype = self.file.held(dtype)
        if x.dtype == dtype:
            return x
        if x.data is not None:
            return self.constant(x.data.astype(dtype))
        if x.dtype == UINT64:
            return self.cast(self.bitcast(x, INT), dtype)
        if dtype == UINT64:
            return self.bitcast(self.cast(x, INT), UINT64)
        return self._retyped("CAST", x, dtype)

    def bitcast(self, x: NewTensor, dtype: Dtype) -> NewTensor:
        """To a type of the same width."""
        if x.data is not None:
            return self.constant(x.data.view(dtype))
        return self._retyped("BITCAST", x, dtype)

    def _retyped(self, op: str, x: NewTensor, dtype: Dtype) -> NewTensor:
        if (op, x, dtype) not in self._shared:
            self._shared[op, x, dtype] = self.add(op, [x], dtype=dtype, shape=x.shape)
        return self._shared[op, x, dtype]

    def sizes(self, sizes: Sizes, shape: Sequence[int] | None = None) -> NewTensor:
        """An int32 vector, or a table of `shape`."""
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes):
            return self.constant(np.reshape(fixed, shape or len(sizes)), INT32)
        scalars = [self.scalar(size) for size in sizes]
        vector = self.add("PACK", scalars, fb.PackOptionsT(valuesCount=len(sizes)), shape=[len(sizes)])
        return vector if shape is None else self.reshape(vector, shape)

    def scalar(self, size: int | NewTensor) -> NewTensor:
        """As int32."""
        return self.constant(size, INT32) if isinstance(size, int) else self.cast(size, INT32)

    def shape_of(self, x: NewTensor) -> NewTensor:
        if is_static(x.shape):
            return self.constant(declared_sizes(x.shape), INT32)
        if ("SHAPE", x) not in self._shared:
            options = fb.ShapeOptionsT(outType=fb.TensorType.INT32)
            self._shared["SHAPE", x] = self.add("SHAPE", [x], options, dtype=INT32, shape=[len(x.shape)])
        return self._shared["SHAPE", x]

    def size_of(self, x: NewTensor, axis: int) -> int | NewTensor:
        size = x.shape[axis]
        if isinstance(size, int):
            return size
        bounds = [self.sizes([number]) for number in (axis, axis + 1, 1)]
        options = fb.StridedSliceOptionsT(shrinkAxisMask=1)
        return self.add("STRIDED_SLICE", [self.shape_of(x), *bounds], options, shape=())

    def reshape(self, x: NewTensor, shape: Shape) -> NewTensor:
        """To a shape with one free size at most."""
        if not shape:  # an empty list of sizes wouldn't count as a constant, and delegates would give up
            return self.add("RESHAPE", [x], fb.ReshapeOptionsT(newShape=[]), shape=())
        return self.add("RESHAPE", [x, self.sizes(declared_sizes(shape))], shape=shape)

    def copy(self, x: NewTensor) -> NewTensor:
        """Where it can, without reading sizes at run time, which delegates don't do."""
        sizes = declared_sizes(x.shape)
        if -1 not in sizes or (sizes.count(-1) == 1 and 0 not in sizes):
            return self.reshape(x, x.shape)
        if x.dtype == FLOAT:
            return self._computed_copy(x)
        return self.add("RESHAPE", [x, self.shape_of(x)], shape=x.shape)

    def transpose(self, x: NewTensor, perm: Sequence[int]) -> NewTensor:
        if x.data is not None:
            return self.constant(x.data.transpose(perm), name=x.name)
        return self.add("TRANSPOSE", [x, self.sizes(perm)], shape=[x.shape[axis] for axis in perm])

    def finish(
        self, outputs: Sequence[NewTensor], names: Sequence[str] = (), unchanged: Sequence[NewTensor] = ()
    ) -> None:
        """`names` are for the inputs, then the outputs. A loop passes `unchanged` inputs on as they are."""
        results: list[NewTensor] = []
        used = set(self.inputs)
        for tensor in outputs:
            needs_own_operator = tensor in used or tensor.data is not None
            if names and self._must_be_computed(tensor):
                results.append(self.add("MAXIMUM", [tensor, tensor], shape=tensor.shape))
            else:
                results.append(self.copy(tensor) if needs_own_operator else tensor)
            used.add(tensor)
        if self.file.may_run_on_gpu:
            self._protect_shared_memory()
        self.table.outputs = [self._index(tensor) for tensor in (*results, *unchanged)]
        given = dict(zip(self.inputs + results, names, strict=False))
        self.table.tensors = [self._table_of(tensor, given.get(tensor)) for tensor in self._indices]

    def _must_be_computed(self, output: NewTensor) -> bool:
        """LiteRT folds a RESHAPE of a constant on loading, and its C API then can't fill that output."""
        is_constant = output.data is not None and output.data.size > 0
        has_kernel = output.dtype in (FLOAT, INT, INT32) and len(output.shape) <= 4
        return is_constant and has_kernel and self.file.may_run_on_gpu

    def _protect_shared_memory(self) -> None:
        """Gives an operator a copy of each operand that it would overwrite while others still need it."""
        tensors, operators = list(self._indices), self.table.operators
        results = [tensors[operator.outputs[0]] for operator in operators]
        wirings = [
            Wiring(
                result.producer or "", operator.inputs, operator.outputs[0], may_move=result.dtype != FLOAT
            )
            for operator, result in zip(operators, results, strict=True)
        ]
        for number, position in reversed(list(overwritten_operands(wirings))):
            inputs, result = wirings[number].inputs, results[number]
            operand = tensors[inputs[position]]
            if is_static([*operand.shape, *result.shape]) and tuple(operand.shape) != tuple(result.shape):
                continue  # it is broadcast, so its memory is too small to take the result
            self._layer = result.layer or ""
            inputs[position] = self._index(self._computed_copy(operand))
            operators.insert(number, operators.pop())

    def _computed_copy(self, x: NewTensor) -> NewTensor:
        """By an operator that doesn't share its input's memory."""
        if x.dtype == FLOAT:
            return self.add("MAXIMUM", [x, self.constant(-np.inf, FLOAT)], shape=x.shape)
        return self.add("CAST", [x], shape=x.shape)

    def _index(self, tensor: NewTensor) -> int:
        return self._indices.setdefault(tensor, len(self._indices))

    def _table_of(self, tensor: NewTensor, name: str | None) -> SchemaObject:
        if name is None:
            name = self.file.names.claim(tensor.origin.tensor if tensor.origin else tensor.name)
            if tensor.origin and not self.index:
                self.file.origins[name] = tensor.origin
        if tensor.layer is not None:
            self.file.layers[name] = tensor.layer
        table = fb.TensorT(name=name, type=TENSOR_TYPES[tensor.dtype], hasRank=True)
        table.shape = [stored_size(size) for size in tensor.shape]
        if not is_static(tensor.shape):
            table.shapeSignature = declared_sizes(tensor.shape)
        if tensor.data is not None:
            table.buffer = self.file.buffer(tensor.data)
        return table
