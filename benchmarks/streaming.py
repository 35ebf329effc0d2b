"""Streams 50 steps through an LSTM with state, from each source and in each target.

    python benchmarks/streaming.py [--sources keras,torch] [--to tflite,onnx]

The reference is the source in its own runtime, which keeps the state itself. Each result is saved, and run
in the target's stock loader with the state fed back. Core ML has no runtime off macOS: as a source it is
judged by the same cell in NumPy, and as a target it is simulated.
"""

import argparse
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measure import table

import nbconvert_kit as nk
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.formats import registry

STEPS, FEATURES, UNITS = 50, 6, 8
TOLERANCE = 2e-4
"""The largest difference over the largest expected magnitude."""
FLOAT16_TOLERANCE = 1e-2
"""Core ML's states are always float16."""

SUFFIXES = {"tensorflow": "", "torch": ".py", "coreml": ".mlpackage", "tensorrt": ".onnx"}

_RANDOM = np.random.default_rng(0)
STREAM = _RANDOM.normal(size=(STEPS, 1, 1, FEATURES)).astype(np.float32)
KERNEL = _RANDOM.normal(0, 0.4, (FEATURES, 4 * UNITS)).astype(np.float32)
RECURRENT = _RANDOM.normal(0, 0.4, (UNITS, 4 * UNITS)).astype(np.float32)
BIAS = np.repeat(np.float32([0, 2, 0, 0]), UNITS)
"""The forget gate stays open, so that a lost state shows for many steps."""

Source = tuple[nk.Model, list[Array]]
"""A model, and its result for each step."""
Call = Callable[[Feeds], list[Array]]


def torch_source(folder: Path) -> Source:
    import torch

    class Streaming(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = torch.nn.LSTM(FEATURES, UNITS)
            self.register_buffer("hidden", torch.full((1, 1, UNITS), 0.5))
            self.register_buffer("cell", torch.full((1, 1, UNITS), -1.0))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            y, (self.hidden, self.cell) = self.lstm(x, (self.hidden, self.cell))
            return y

    torch.manual_seed(0)
    module = Streaming().eval()
    model = nk.load(module, inputs=torch.from_numpy(STREAM[0]))
    with torch.no_grad():
        return model, [module(torch.from_numpy(x)).numpy() for x in STREAM]


def keras_source(folder: Path) -> Source:
    import keras

    net = keras.Sequential(
        [keras.Input(batch_shape=STREAM[0].shape), keras.layers.LSTM(UNITS, stateful=True)]
    )
    net.set_weights([KERNEL, RECURRENT, BIAS])
    net.save(folder / "lstm.keras")
    return nk.load(folder / "lstm.keras"), [net.predict_on_batch(x) for x in STREAM]


def _saved_model(folder: Path) -> str:
    import tensorflow as tf

    module = tf.Module()
    module.hidden = tf.Variable(tf.fill((1, UNITS), 0.5), name="hidden")
    module.cell = tf.Variable(tf.fill((1, UNITS), -1.0), name="cell")

    @tf.function(input_signature=[tf.TensorSpec(STREAM[0].shape)])
    def step(x: tf.Tensor) -> dict[str, tf.Tensor]:
        write, forget, new, output = tf.split(x[0] @ KERNEL + module.hidden @ RECURRENT + BIAS, 4, 1)
        module.cell.assign(tf.sigmoid(forget) * module.cell + tf.sigmoid(write) * tf.tanh(new))
        return {"y": module.hidden.assign(tf.sigmoid(output) * tf.tanh(module.cell))}

    tf.saved_model.save(module, str(folder / "saved"), signatures=step)
    return str(folder / "saved")


def tensorflow_source(folder: Path) -> Source:
    import tensorflow as tf

    loaded = tf.saved_model.load(path := _saved_model(folder))
    return nk.load(path), [
        loaded.signatures["serving_default"](x=tf.constant(x))["y"].numpy() for x in STREAM
    ]


def _tflite_source(folder: Path, content: bytes) -> Source:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, expected = Interpreter(model_content=content), []
    interpreter.allocate_tensors()
    for x in STREAM:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        expected.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    (folder / "lstm.tflite").write_bytes(content)
    return nk.load(folder / "lstm.tflite"), expected


def tflite_variables_source(folder: Path) -> Source:
    import tensorflow as tf

    return _tflite_source(folder, tf.lite.TFLiteConverter.from_saved_model(_saved_model(folder)).convert())


def tflite_fused_source(folder: Path) -> Source:
    """TensorFlow's converter fuses only Keras 2's LSTM."""
    import tensorflow as tf
    import tf_keras

    net = tf_keras.Sequential([tf_keras.layers.LSTM(UNITS, return_sequences=True)])
    step = tf.function(net).get_concrete_function(tf.TensorSpec(STREAM[0].shape))
    net.set_weights([KERNEL, RECURRENT, BIAS])
    net.save(folder / "saved", save_format="tf", signatures=step)
    content = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert()
    model, expected = _tflite_source(folder, content)
    assert model.find(op="UNIDIRECTIONAL_SEQUENCE_LSTM"), "the converter has not fused the layer"
    return model, expected


def coreml_source(folder: Path) -> Source:
    import coremltools as ct
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import Var, types

    state = mb.StateTensorSpec((1, UNITS), types.fp16), mb.StateTensorSpec((1, UNITS), types.fp16)

    @mb.program([mb.TensorSpec(STREAM[0].shape), *state], opset_version=ct.target.iOS18)
    def step(x: Var, hidden: Var, cell: Var) -> Var:
        first = [mb.cast(x=mb.read_state(input=value), dtype="fp32") for value in (hidden, cell)]
        gates = np.arange(4 * UNITS).reshape(4, -1)[[0, 1, 3, 2]].ravel()  # Core ML has the cell's last
        weights = {"weight_ih": KERNEL.T[gates], "weight_hh": RECURRENT.T[gates], "bias": BIAS[gates]}
        y, *last = mb.lstm(x=x, initial_h=first[0], initial_c=first[1], **weights)
        for variable, value in zip((hidden, cell), last, strict=True):
            mb.coreml_update_state(state=variable, value=mb.cast(x=value, dtype="fp16"))
        return y

    package = ct.convert(
        step, minimum_deployment_target=ct.target.iOS18, compute_precision=ct.precision.FLOAT32
    )
    package.save(str(folder / "lstm.mlpackage"))
    return nk.load(folder / "lstm.mlpackage"), _in_numpy()


def _in_numpy() -> list[Array]:
    def sigmoid(x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    hidden, cell, results = np.zeros((1, UNITS)), np.zeros((1, UNITS)), []
    for x in STREAM:
        write, forget, new, output = np.split(x[0] @ KERNEL + hidden @ RECURRENT + BIAS, 4, 1)
        cell = sigmoid(forget) * cell + sigmoid(write) * np.tanh(new)
        results.append(sigmoid(output) * np.tanh(cell))
        hidden, cell = results[-1].astype(np.float16), cell.astype(np.float16)
    return results


def onnx_source(folder: Path) -> Source:
    """ONNX has no state of its own, so the file has it as inputs and outputs."""
    import onnx

    state = f"float[1, 1, {UNITS}]"
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        step (float[1, 1, {FEATURES}] x, {state} hidden, {state} cell)
            => (float[1, 1, 1, {UNITS}] y, {state} hidden_next, {state} cell_next) {{
            y, hidden_next, cell_next = LSTM <hidden_size = {UNITS}> (x, kernel, recurrent, , , hidden, cell)
        }}""")
    weights = {"kernel": KERNEL.T[None], "recurrent": RECURRENT.T[None]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(weights[name], name) for name in weights)
    onnx.save(model, folder / "lstm.onnx")
    loaded = nk.load(folder / "lstm.onnx")
    return loaded, streamed(loaded, opened(loaded, folder / "lstm.onnx"))


SOURCES = {
    "torch": torch_source,
    "keras": keras_source,
    "tensorflow": tensorflow_source,
    "tflite-variables": tflite_variables_source,
    "tflite-fused": tflite_fused_source,
    "coreml": coreml_source,
    "onnx": onnx_source,
}


def opened(model: nk.Model, path: Path) -> Call:
    """The saved model in its format's stock loader. Results are in the model's order."""
    names = [spec.name for spec in model.outputs]
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return lambda feeds: session.run(names, feeds)
    if path.suffix == ".keras":
        import keras

        net = keras.saving.load_model(path)
        return lambda feeds: net.predict_on_batch(list(feeds.values()))
    if path.suffix == ".py":
        import torch

        module = runpy.run_path(str(path))["load"]()
        return lambda feeds: [y.detach().numpy() for y in module(*map(torch.tensor, feeds.values()))]
    run = _by_name(path)
    return lambda feeds: list(map(np.asarray, map(run(**feeds).get, names)))


def _by_name(path: Path) -> Callable[..., dict[str, Array]]:
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()
    if path.suffix == ".mlpackage":
        package = nk.load(path)
        return lambda **feeds: package.run(feeds)
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    return lambda **feeds: loaded.signatures["serving_default"](**feeds)


def streamed(model: nk.Model, call: Call) -> list[Array]:
    state, results = model.initial_state, []
    for x in STREAM:
        outputs = call({model.inputs[0].name: x, **state})
        by_name = {spec.name: value for spec, value in zip(model.outputs, outputs, strict=True)}
        state = {name: by_name[f"{name}_next"] for name in state}
        results.append(outputs[0])
    return results


def judged(exposed: nk.Model, expected: list[Array], target: str, folder: Path) -> tuple[str, float]:
    """Our own verdict, and the largest error over all steps."""
    converted = exposed.convert(target)
    path = converted.save(folder / f"as_{target}{SUFFIXES.get(target, f'.{target}')}")
    actual = np.reshape(streamed(converted, opened(converted, path)), np.shape(expected))
    return converted.conversion_check.verdict, np.abs(actual - expected).max() / np.abs(expected).max()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sources", default=",".join(SOURCES))
    parser.add_argument("--to", default=",".join(registry.TARGETS))
    arguments = parser.parse_args()
    targets, rows, failures = arguments.to.split(","), [], 0
    for name in arguments.sources.split(","):
        with tempfile.TemporaryDirectory() as folder:
            model, expected = SOURCES[name](Path(folder))
            exposed = model.patch(nk.fixes.expose_state()) if model.file.state else model
            results = [judged(exposed, expected, target, Path(folder)) for target in targets]
        tolerance = FLOAT16_TOLERANCE if name == "coreml" else TOLERANCE
        failures += sum(not error <= tolerance for _, error in results)
        rows.append([name, *(f"{error:.0e}, {verdict}" for verdict, error in results)])
    print(table(["source", *targets], rows))
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
