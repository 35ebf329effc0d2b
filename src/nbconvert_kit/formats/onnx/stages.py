"""Runs a very long graph a part at a time, since onnxruntime's start-up grows faster than its nodes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.formats.onnx.proto import ModelProto
from nbconvert_kit.formats.onnx.topology import reads
from nbconvert_kit.formats.onnx.values import info_of

STAGE_NODES = 2500

Run = Callable[[Path, Sequence[Feeds], Sequence[str]], list[dict[str, Array]]]


def run_in_stages(
    path: Path, samples: Sequence[Feeds], names: Sequence[str], run: Run
) -> list[dict[str, Array]]:
    """For a sorted graph. Raises a ModelError if anything but arrays would pass between the parts."""
    model = ModelProto.FromString(path.read_bytes())
    nodes, weights = list(model.graph.node), {tensor.name: tensor for tensor in model.graph.initializer}
    stages = [nodes[start : start + STAGE_NODES] for start in range(0, len(nodes), STAGE_NODES)]
    used = [dict.fromkeys(name for node in stage for name in reads(node)) for stage in stages]
    last_use = {name: index for index, read in enumerate([*used, names]) for name in read}
    values = [dict(sample) for sample in samples]
    for index, (stage, read) in enumerate(zip(stages, used, strict=True)):
        inputs = [name for name in read if name in values[0]]
        outputs = [name for node in stage for name in node.output if last_use.get(name, 0) > index]
        part = ModelProto(
            ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions
        )
        part.graph.node.extend(stage)
        part.graph.initializer.extend(weights[name] for name in read if name in weights)
        part.graph.input.extend(info_of(TensorSpec(n, _array(values[0], n).dtype, None)) for n in inputs)
        part.graph.output.extend(info_of(TensorSpec(name, None, None)) for name in outputs)
        file = path.with_suffix(".stage")  # beside the weights that it refers to
        try:
            file.write_bytes(part.SerializeToString())
            results = run(file, [{name: known[name] for name in inputs} for known in values], outputs)
        finally:
            file.unlink(missing_ok=True)
        values = [
            {name: value for name, value in (known | result).items() if last_use.get(name, 0) > index}
            for known, result in zip(values, results, strict=True)
        ]
    return [{name: _array(known, name) for name in names} for known in values]


def _array(values: dict[str, Any], name: str) -> Array:
    if not isinstance(value := values.get(name), np.ndarray):
        raise ModelError(f"{name} is no computed array.")
    return value
