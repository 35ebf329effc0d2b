"""A 3 GB model and long ones of small layers, in ONNX, Keras, Core ML and TensorFlow's three forms.

A block adds `tanh(x @ w + b)` to `x`. With `branches`, a sigmoid gates that: of the block's own product in
the first half of the model and, as in a U-Net, of an early block's tanh in the second half.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

import nbconvert_kit as nk
from nbconvert_kit.hub.tensorflow.tracing import LiveObject

LARGE_WIDTH, LARGE_LAYERS = 4096, 45
LARGE_MEGABYTES = 4 * LARGE_LAYERS * LARGE_WIDTH**2 / 1e6
SMALL_WIDTH = 8
NODES_PER_BLOCK = {"onnx": 4, "keras": 3, "coreml": 3, "frozen": 8, "checkpoint": 12, "savedmodel": 9}
"""As a summary counts them. A checkpoint also has nodes that initialize and restore its variables."""
NODES_PER_GATE = 2
SUFFIXES = {"coreml": ".mlpackage", "keras": ".keras"}


class Design(NamedTuple):
    matrices: Iterable[np.ndarray]
    blocks: int
    width: int
    branches: bool = False

    def skipped_from(self, block: int) -> int | None:
        """The early block whose tanh gates this one."""
        mirrored = self.blocks - 1 - block
        return mirrored if mirrored < block else None


def large(folder: Path, kind: str) -> Path:
    shape = (LARGE_WIDTH, LARGE_WIDTH)
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(LARGE_WIDTH**0.5)
    matrices = (np.roll(matrix, shift, axis=0) for shift in range(LARGE_LAYERS))
    return _written(folder / "large", kind, Design(matrices, LARGE_LAYERS, LARGE_WIDTH))


def long(folder: Path, kind: str, nodes: int, *, branches: bool = False) -> Path:
    """Its weights are so small that the output still depends on the input."""
    blocks = nodes // (NODES_PER_BLOCK[kind] + (NODES_PER_GATE if branches else 0))
    matrices = np.random.default_rng(0).normal(0, 1e-3, (blocks, SMALL_WIDTH, SMALL_WIDTH))
    design = Design(matrices.astype(np.float32), blocks, SMALL_WIDTH, branches)
    return _written(folder / f"long{nodes}", kind, design)


def _written(folder: Path, kind: str, design: Design) -> Path:
    folder.mkdir()
    if kind not in ("onnx", *SUFFIXES):
        return _in_tensorflow(folder, kind, design)
    path = _in_onnx(folder, design)
    if kind == "onnx":
        return path
    return nk.load(path).convert(kind, check=False).save(path.with_suffix(SUFFIXES[kind]))


def _onnx_block(n: int, design: Design) -> list[NodeProto]:
    nodes = [
        helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"product{n}"]),
        helper.make_node("Add", [f"product{n}", f"b{n}"], [f"shifted{n}"]),
        helper.make_node("Tanh", [f"shifted{n}"], [f"tanh{n}"]),
    ]
    if design.branches:
        early = design.skipped_from(n)
        nodes += [
            helper.make_node("Sigmoid", [f"shifted{n}" if early is None else f"tanh{early}"], [f"gate{n}"]),
            helper.make_node("Mul", [f"tanh{n}", f"gate{n}"], [f"gated{n}"]),
        ]
    return [*nodes, helper.make_node("Add", [f"x{n}", nodes[-1].output[0]], [f"x{n + 1}"])]


def _in_onnx(folder: Path, design: Design) -> Path:
    nodes, tensors = [], []
    with (folder / "weights.bin").open("wb") as file:
        for n, matrix in enumerate(design.matrices):
            if design.width == LARGE_WIDTH:
                tensor = TensorProto(name=f"w{n}", dims=matrix.shape, data_type=TensorProto.FLOAT)
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in {"location": "weights.bin", "offset": file.tell()}.items():
                    tensor.external_data.add(key=key, value=str(value))
                matrix.tofile(file)
            else:
                tensor = numpy_helper.from_array(matrix, f"w{n}")
            tensors += [tensor, numpy_helper.from_array(matrix[0], f"b{n}")]
            nodes += _onnx_block(n, design)
    ends = (nodes[0].input[0], nodes[-1].output[0])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, design.width]) for name in ends)
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def _network(x: LiveObject, matrices: Iterable[LiveObject], design: Design) -> LiveObject:
    import tensorflow as tf

    tanhs = []
    for block, matrix in enumerate(matrices):
        shifted = x @ matrix * 0.5 + 1e-4  # with a scale, since folding it makes new weights
        step = tf.tanh(shifted)
        tanhs.append(step)
        if design.branches:
            early = design.skipped_from(block)
            step *= tf.sigmoid(shifted if early is None else tanhs[early])
        x += step
    return x


def _in_tensorflow(path: Path, kind: str, design: Design) -> Path:
    import tensorflow as tf

    shape = [1, design.width]
    if kind == "savedmodel":
        root = tf.train.Checkpoint(weights=[tf.Variable(matrix) for matrix in design.matrices])
        serve = tf.function(lambda x: {"scores": _network(x, root.weights, design)}, autograph=False)
        tf.saved_model.save(root, str(path), serve.get_concrete_function(tf.TensorSpec(shape, name="x")))
        return path
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, shape, "x")
        if kind == "frozen":
            tf.identity(_network(x, design.matrices, design), "scores")
            (path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
        else:
            values = {v1.placeholder(tf.float32, matrix.shape): matrix for matrix in design.matrices}
            variables = [v1.Variable(value, use_resource=False) for value in values]
            tf.identity(_network(x, variables, design), "scores")
            session.run(v1.global_variables_initializer(), values)
            v1.train.Saver().save(session, str(path / "model"))
    return path
