"""Small ONNX models, written as text."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def parsed(text, opset=17, **weights):
    """`weights` become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def convnet(batch="batch"):
    """Has a weight on each side of the size from which weights stay in blobs."""
    text = f"""convnet (float[{batch}, 3, 8, 8] image) => (float[{batch}, 10] scores) {{
        [conv] features = Conv <pads = [1, 1, 1, 1]> (image, kernel, bias)
        [act] active = LeakyRelu <alpha = 0.1> (features)
        [flatten] flat = Reshape (active, shape)
        [dense] logits = MatMul (flat, dense_weight)
        [softmax] scores = Softmax (logits)
    }}"""
    shape = np.array([batch if isinstance(batch, int) else -1, 256])
    dense = normal(256, 10) / 64
    return parsed(text, kernel=normal(4, 3, 3, 3), bias=normal(4), shape=shape, dense_weight=dense)


def run(model, **feeds):
    """In onnxruntime itself, after ONNX's own checker."""
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
