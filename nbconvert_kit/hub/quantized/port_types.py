"""Turns a quantized ONNX model's inputs and outputs from integers into real numbers, and back."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import listed
from nbconvert_kit.hub.draft import Draft
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.ports import rounding_steps
from nbconvert_kit.hub.topology import rename
from nbconvert_kit.hub.values import element_type


def with_real_ports(file: OnnxFile) -> OnnxFile:
    """The model with float32 in place of each input and output that holds quantized integers."""
    dtypes = {spec.name: spec.dtype for spec in file.inputs + file.outputs}
    ports = {name: _parameters(steps, dtypes[name]) for name, steps in file.quantization.items()}
    return _with_converted_ports(file, ports, np.float32, "QuantizeLinear", "DequantizeLinear")


def with_integer_ports(file: OnnxFile, io: str) -> OnnxFile:
    """An int8 model with this type for each input and output that holds real numbers, on its own steps."""
    file = with_real_ports(file)
    stated = rounding_steps(file)
    ends = file.inputs + file.outputs
    unrounded = [spec.name for spec in ends if spec.dtype == np.float32 and spec.name not in stated]
    if unrounded:
        raise ModelError(
            f"The model is quantized, but states no scale for {listed(map(repr, unrounded))}. Leave `io` and "
            "`device` out, or cut it at quantized tensors with nk.load(..., inputs=, outputs=)."
        )
    ports = {name: _parameters(steps.stored_as(np.dtype(io)), io) for name, steps in stated.items()}
    return _with_converted_ports(file, ports, io, "DequantizeLinear", "QuantizeLinear")


def _parameters(steps: Quantization, dtype: DTypeLike | None) -> tuple[Array, Array]:
    return steps.scale.reshape(()), steps.zero_point.astype(dtype).reshape(())


def _with_converted_ports(
    file: OnnxFile,
    ports: Mapping[str, tuple[Array, Array]],
    dtype: DTypeLike,
    on_inputs: str,
    on_outputs: str,
) -> OnnxFile:
    """Each of `ports` gets this type, and an operator that converts it by its scale and zero point."""
    if not ports:
        return file
    draft = Draft(file)
    inner_names = {name: draft.names.claim(f"{name}/inner") for name in ports}
    rename(draft.graph, inner_names)
    inputs = {spec.name for spec in file.inputs}
    for name, inner in inner_names.items():
        if name in inputs:
            draft.add(draft.graph, on_inputs, name, *ports[name], output=inner)
        else:
            draft.add(draft.graph, on_outputs, inner, *ports[name], output=name)
        for info in (*draft.graph.input, *draft.graph.output):
            if info.name == inner:
                info.name = name
                info.type.tensor_type.elem_type = element_type(dtype)
    return draft.finish()
