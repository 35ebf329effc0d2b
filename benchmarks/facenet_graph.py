"""Writes a case folder with a frozen graph like the published FaceNet's: 90 MB, and over 2,000 Switch nodes.

    python benchmarks/facenet_graph.py FOLDER

It is an Inception-ResNet v1 with random weights, behind a queue, with each batch norm under `phase_train`.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
SIZE = 160
Layer = tuple[int, tuple[int, int], int, str]
"""Filters, window, stride and padding."""


def same(filters: int, height: int = 1, width: int | None = None) -> Layer:
    return filters, (height, width or height), 1, "SAME"


def valid(filters: int, stride: int = 2) -> Layer:
    return filters, (3, 3), stride, "VALID"


class FaceNet:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.flag = v1.placeholder(tf.bool, name="phase_train")

    def weights(self, *shape: int, mean: float = 0.0) -> Any:
        spread = 0.1 if len(shape) == 1 else np.sqrt(1.5 / np.prod(shape[:-1]))
        return tf.identity(tf.constant(self.random.normal(mean, spread, shape), tf.float32), "read")

    def batch_norm(self, x: Any) -> Any:
        channels = x.shape[-1]
        gamma, beta = tf.ones(channels), self.weights(channels)
        moving = self.weights(channels), self.weights(channels, mean=1.0)
        y, *observed = v1.cond(
            self.flag,
            lambda: v1.nn.fused_batch_norm(x, gamma, beta),
            lambda: v1.nn.fused_batch_norm(x, gamma, beta, *moving, is_training=False),
        )

        def updated() -> Any:  # freezing has turned each AssignSub into a Sub
            steps = [
                old.op.inputs[0] - (old - new) * 0.005 for old, new in zip(moving, observed, strict=True)
            ]
            with tf.control_dependencies(steps):
                return tf.identity(y)

        return v1.cond(self.flag, updated, lambda: y)

    def chain(self, x: Any, layers: Sequence[Layer]) -> Any:
        for filters, window, stride, padding in layers:
            with v1.name_scope("Conv2d"):
                x = tf.nn.conv2d(x, self.weights(*window, x.shape[-1], filters), stride, padding)
                x = tf.nn.relu(self.batch_norm(x))
        return x

    def blocks(self, x: Any, count: int, scale: float, *branches: Sequence[Layer]) -> Any:
        for _ in range(count):
            with v1.name_scope("Block"):
                mixed = tf.concat([self.chain(x, branch) for branch in branches], 3)
                up = tf.nn.conv2d(mixed, self.weights(1, 1, mixed.shape[-1], x.shape[-1]), 1, "SAME")
                x = tf.nn.relu(x + scale * tf.nn.bias_add(up, self.weights(x.shape[-1])))
        return x

    def reduction(self, x: Any, *branches: Sequence[Layer]) -> Any:
        return tf.concat(
            [*(self.chain(x, branch) for branch in branches), tf.nn.max_pool2d(x, 3, 2, "VALID")], 3
        )

    def embed(self, x: Any) -> Any:
        x = tf.nn.max_pool2d(self.chain(x, [valid(32), valid(32, 1), same(64, 3)]), 3, 2, "VALID")
        x = self.chain(x, [same(80), valid(192, 1), valid(256)])
        x = self.blocks(x, 5, 0.17, *([same(32)] + [same(32, 3)] * depth for depth in range(3)))
        x = self.reduction(x, [valid(384)], [same(192), same(192, 3), valid(256)])
        x = self.blocks(x, 10, 0.1, [same(128)], [same(128), same(128, 1, 7), same(128, 7, 1)])
        x = self.reduction(
            x, [same(256), valid(384)], [same(256), valid(256)], [same(256), same(256, 3), valid(256)]
        )
        x = self.blocks(x, 6, 0.2, [same(192)], [same(192), same(192, 1, 3), same(192, 3, 1)])
        flat = tf.reshape(tf.nn.avg_pool2d(x, list(x.shape[1:3]), 1, "VALID"), [-1, x.shape[-1]])
        kept = v1.cond(self.flag, lambda: tf.nn.dropout(flat, 0.2), lambda: tf.identity(flat))
        bottleneck = tf.reshape(kept @ self.weights(flat.shape[-1], 512), [-1, 1, 1, 512])
        return tf.reshape(self.batch_norm(bottleneck), [-1, 512])


def main(folder: Path) -> None:
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        queue = tf.queue.FIFOQueue(64, [tf.float32, tf.int32], [(SIZE, SIZE, 3), ()])
        images, labels = queue.dequeue_up_to(v1.placeholder(tf.int32, name="batch_size"), name="batch_join")
        tf.identity(labels, "label_batch")
        tf.nn.l2_normalize(FaceNet().embed(tf.identity(images, "input")), 1, 1e-10, name="embeddings")
    frozen = v1.graph_util.extract_sub_graph(graph.as_graph_def(), ["embeddings", "label_batch"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.pb").write_bytes(frozen.SerializeToString())
    case = {"model": "model.pb", "inputs": {"input": [1, SIZE, SIZE, 3]}, "outputs": ["embeddings"]}
    (folder / "case.json").write_text(json.dumps(case))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
