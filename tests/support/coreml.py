"""Small ONNX models to convert to Core ML."""

import numpy as np
import onnx

import nbconvert_kit as nk


def from_text(graph, **weights):
    """Outputs are given by name alone, and their types are inferred."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return nk.load(onnx.shape_inference.infer_shapes(model))


def small_cnn(shape="1,3,8,8", *, channels_last=False, width=16):
    random = np.random.default_rng(1)
    weights = {"w": (width, 3, 3, 3), "v": (width, width, 3, 3), "d": (width, 3)}
    return from_text(
        f"""(float[{shape}] image) => (scores) {{
            planes = Transpose<perm={[0, 3, 1, 2] if channels_last else [0, 1, 2, 3]}>(image)
            first = Conv<pads=[1,1,1,1]>(planes, w)
            active = Relu(first)
            second = Conv<strides=[2,2]>(active, v)
            pooled = GlobalMaxPool(second)
            flat = Flatten(pooled)
            logits = MatMul(flat, d)
            scores = Softmax(logits)
        }}""",
        **{
            name: (random.normal(size=size) / np.sqrt(np.prod(size) / size[name == "d"])).astype(np.float32)
            for name, size in weights.items()
        },
    )
