"""Converts a frozen TensorFlow 1 graph with the standard tool, after the repairs that an expert would make.

    python benchmarks/expert.py {onnx,tflite,coreml} CASE OUTPUT

A case is a folder with a `case.json` that gives `model`, `inputs` with their shapes, and `outputs`.
"""

import json
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

Shapes = Mapping[str, Sequence[int]]


def repaired(path: Path, inputs: Shapes, outputs: Sequence[str]) -> Any:
    """Each training flag becomes a constant False, and each input a placeholder."""
    graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    for node in graph.node:
        if node.op.startswith("Placeholder") and node.attr["dtype"].type == tf.bool.as_datatype_enum:
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Const"))
            node.attr["dtype"].type = tf.bool.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(False))
        elif node.name in inputs:
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Placeholder"))
            node.attr["dtype"].type = tf.float32.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(inputs[node.name]).as_proto())
    return tf.compat.v1.graph_util.extract_sub_graph(graph, outputs)


def without_switches(graph: Any, outputs: Sequence[str]) -> Any:
    """coremltools has no Switch, so only the False side of each is kept. Nodes come in creation order."""
    flags = {
        node.name
        for node in graph.node
        if node.op == "Const" and node.attr["value"].tensor.bool_val == [False]
    }
    dead = set()
    for node in graph.node:
        node.attr.pop("_class", None)
        node.attr.pop("_output_shapes", None)
        live = [
            name for name in node.input if name not in dead and name.lstrip("^").split(":")[0] not in dead
        ]
        if node.op == "Merge" and len(live) == 1:
            node.op, node.input[:] = "Identity", live
            del node.attr["N"]
        elif len(live) < len(node.input):
            dead.add(node.name)
        elif node.op == "Switch" and node.input[1] in flags:
            node.op, node.input[:] = "Identity", node.input[:1]
            dead.add(f"{node.name}:1")
        elif node.op == "Identity" and node.input[0] in flags:
            flags.add(node.name)
    return tf.compat.v1.graph_util.extract_sub_graph(graph, outputs)


def main(target: str, folder: Path, output: Path) -> None:
    case = json.loads((folder / "case.json").read_text())
    inputs, outputs = case["inputs"], case["outputs"]
    graph = repaired(folder / case["model"], inputs, outputs)
    if target == "coreml":
        import coremltools as ct

        graph = without_switches(graph, outputs)
        types = [ct.TensorType(name, shape) for name, shape in inputs.items()]
        ct.convert(graph, "tensorflow", types, outputs, compute_precision=ct.precision.FLOAT32).save(
            str(output)
        )
        return
    (frozen := output.with_suffix(".pb")).write_bytes(graph.SerializeToString())
    del graph
    if target == "tflite":
        converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(
            str(frozen), list(inputs), outputs, inputs
        )
        output.write_bytes(converter.convert())
        return
    given, wanted = (",".join(f"{name}:0" for name in names) for names in (inputs, outputs))
    sys.argv[1:] = [
        f"--graphdef={frozen}",
        f"--output={output}",
        f"--inputs={given}",
        f"--outputs={wanted}",
        "--opset=17",
    ]
    runpy.run_module("tf2onnx.convert", run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
