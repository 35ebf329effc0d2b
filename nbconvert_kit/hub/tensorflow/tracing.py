"""A trace: the graph of a live TensorFlow object and its weights, in a folder that any process can read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbconvert_kit.core.blobs import Blob, append
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.tensorflow.dtypes import BFLOAT16, CODES, DTYPES, STRING
from nbconvert_kit.hub.tensorflow.graph import tensor_name
from nbconvert_kit.hub.tensorflow.proto import Message
from nbconvert_kit.hub.tensorflow.stored import Shard, Stored

LiveObject = Any
"""Something of the `tensorflow` package, such as a function, a session or the package itself."""


class Trace(NamedTuple):
    """`graph` holds a GraphDef. `values` are by node; `inputs` and `outputs` map names to tensors."""

    graph: Shard
    values: Mapping[str, Stored]
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    variable_names: Mapping[str, str]
    """By node. A function knows the variables that it has captured only by where it first reads them."""


def arguments_of(function: LiveObject) -> list[str]:
    """The tensors that a ConcreteFunction's caller gives, without those that it has captured."""
    count = len(function.inputs) - len(function.captured_inputs)
    return [tensor_name(tensor.name) for tensor in function.inputs[:count]]


def trace_to(
    folder: Path,
    function: LiveObject,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    allow_tables: bool = False,
    variable_names: Mapping[int, str] | None = None,
) -> None:
    """Write a ConcreteFunction and what it captures. The names are given in its order.

    With `allow_tables`, a lookup table stays a placeholder, which the caller must then cut off.
    `variable_names` are by the `id` of a handle, and take the place of the variables' own.
    """
    variables = {id(variable.handle): variable for variable in function.variables}
    names = {handle: tensor_name(variable.name) for handle, variable in variables.items()}
    names.update(variable_names or {})
    captured, captured_names = {}, {}
    for outer, inner in zip(function.captured_inputs, function.inputs[len(inputs) :], strict=True):
        if id(outer) in variables:
            captured_names[inner.op.name] = names[id(outer)]
        if id(outer) in variables or inner.dtype.name != "resource":
            captured[inner.op.name] = variables.get(id(outer), outer)
        elif not allow_tables:
            raise ModelError(
                f"The function uses {inner.op.name}, a lookup table or another resource that is no variable. "
                "Save it with tf.saved_model.save, and open that folder."
            )
    results = [tensor_name(tensor.name) for tensor in function.outputs]
    write_trace(
        folder,
        function.graph.as_graph_def(),
        values=((name, value.numpy()) for name, value in captured.items()),
        inputs=dict(zip(inputs, arguments_of(function), strict=True)),
        outputs=dict(zip(outputs, results, strict=True)),
        variable_names=captured_names,
    )


def write_trace(
    folder: Path,
    graph_def: Message,
    values: Iterable[tuple[str, Array]] = (),
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    variable_names: Mapping[str, str] | None = None,
) -> None:
    """`values` are taken one at a time, so that only one weight is ever copied to memory."""
    folder.mkdir()
    (folder / "graph").write_bytes(graph_def.SerializeToString())
    places = {}
    with (folder / "values").open("wb") as file:
        for name, value in values:
            array = np.asarray(value)
            if array.dtype.name == "bfloat16":  # a type of the ml_dtypes package
                array = array.view(BFLOAT16)
            if array.dtype in CODES and array.dtype != STRING:
                places[name] = (append(file, array), CODES[array.dtype], array.shape)
    contents = {"values": places, "inputs": inputs or {}, "outputs": outputs or {}}
    contents["variables"] = variable_names or {}
    (folder / "contents").write_text(json.dumps(contents))


def read_trace(folder: Blob) -> Trace:
    contents = json.loads((folder.path / "contents").read_text())
    shard = Shard(folder, "values")
    values = {
        name: Stored(shard, offset, DTYPES[code], tuple(shape))
        for name, (offset, code, shape) in contents["values"].items()
    }
    return Trace(
        Shard(folder, "graph"), values, contents["inputs"], contents["outputs"], contents["variables"]
    )
