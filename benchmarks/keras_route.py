"""ONNX to Keras: cold time and memory beside onnx2tf, and whether the result can be fine-tuned.

python benchmarks/keras_route.py time [MODEL...]
python benchmarks/keras_route.py train [MODEL...]
python benchmarks/keras_route.py write [MODEL...]    our writer beside real layers and `model.save`
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import peers
from measure import cold, cold_python, table

CONVERT = (
    "import json, sys, nbconvert_kit as nk\n"
    "model = nk.load(sys.argv[1], inputs=json.loads(sys.argv[2])).convert('keras')\n"
    "assert model.comparison.verdict == 'agrees'\n"
    "model.save(sys.argv[3])"
)
BATCH, STEPS = 4, 3
TIMED = ("mobilenetv2", "mobilevit_xs")
AUDIO = ("silero_vad", "whisper_tiny_encoder")


def _case(folder: Path) -> tuple[Path, dict[str, list[int]]]:
    case = json.loads((folder / "case.json").read_text())
    return folder / case["model"], case["inputs"]


def timing(folder: Path) -> list[object]:
    onnx2tf = peers.environment("onnx2tf-keras").absolute() / "onnx2tf"
    model, shapes = _case(folder)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        converted = cold_python(CONVERT, model, json.dumps(shapes), work / "model.keras")
        shutil.copyfile(model, work / "model.onnx")  # onnx2tf rewrites its input
        sizes = [f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items()]
        # Only its TensorFlow back end builds Keras layers.
        command = [
            onnx2tf,
            "-i",
            "model.onnx",
            "-o",
            "out",
            "-n",
            "-tb",
            "tf_converter",
            "-oh5",
            "-ois",
            *sizes,
        ]
        peer = cold(command, work, os.environ | {"PATH": f"{onnx2tf.parent}{os.pathsep}{os.environ['PATH']}"})
        wrote = peer.succeeded and any(work.glob("out/*.h5"))
    ratios = [f"{converted.seconds / peer.seconds:.2f}", f"{converted.megabytes / peer.megabytes:.2f}"]
    costs = [f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB" for cost in (converted, peer)]
    return [folder.name, *costs, *(ratios if wrote else ["onnx2tf wrote no Keras file", ""])]


def training(folder: Path) -> list[object]:
    """The task is to shrink the first output, which needs no labels."""
    import keras

    import nbconvert_kit as nk

    path, shapes = _case(folder)
    source = nk.load(path, inputs=shapes)
    outline, model = source.file.outline, source.convert("keras", check=False).native
    stored = [outline.tensors[name] for name in outline.weights]
    floats = sum(np.prod(spec.shape) for spec in stored if spec.dtype.kind == "f")
    share = sum(np.prod(weight.shape) for weight in model.trainable_weights) / floats
    with np.load(folder / "io.npz") as sample:
        rows = [sample[f"in:{spec.name}"] for spec in source.inputs]
    batch = [np.concatenate([np.roll(row, shift, -1) for shift in range(BATCH)]) for row in rows]
    zeros = np.zeros(
        (BATCH, *next(iter(source.run(dict(zip(shapes, rows, strict=True))).values())).shape[1:])
    )
    model.compile(keras.optimizers.Adam(1e-5), "mse", run_eagerly=True)
    inputs = batch if len(batch) > 1 else batch[0]
    losses = model.fit(inputs, zeros, batch_size=BATCH, epochs=STEPS, verbose=0).history["loss"]
    return [folder.name, f"{share:.1%}", f"{losses[0]:.4g}", f"{losses[-1]:.4g}"]


def writing(folder: Path) -> list[object]:
    """CPU seconds. Opening a file makes, calls and fills the same layers that a writer would have to."""
    import keras

    import nbconvert_kit as nk
    from nbconvert_kit.core.garbage_collection import defer_full_gc
    from nbconvert_kit.formats.keras import write
    from nbconvert_kit.formats.keras.from_graph.worker import write_model

    path, shapes = _case(folder)
    source = nk.load(path, inputs=shapes)
    graph, _ = write.lower(source.file)
    inputs, outputs = ([spec.name for spec in specs] for specs in (source.inputs, source.outputs))
    with tempfile.TemporaryDirectory() as name, defer_full_gc():
        work = Path(name)
        source.convert("keras", check=False).file.save(work / "model.keras")
        start = time.process_time()
        write_model(graph, inputs, outputs, work / "weights.h5")
        written = time.process_time()
        keras.saving.load_model(work / "model.keras").save(work / "resaved.keras")
        return [folder.name, f"{written - start:.2f} s", f"{time.process_time() - written:.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=["time", "train", "write"])
    parser.add_argument("models", nargs="*", help="names in the corpus")
    options = parser.parse_args()
    cases = {folder.name: folder for folder in peers.corpus()}
    if options.work == "time":
        header = ["model", "nbconvert-kit", "onnx2tf", "time ratio", "memory ratio"]
        print(table(header, [timing(cases[name]) for name in options.models or TIMED]))
    elif options.work == "write":
        header = ["model", "our writer", "real layers and model.save"]
        print(table(header, [writing(cases[name]) for name in options.models or TIMED]))
    else:
        names = options.models or [name for name in cases if name not in AUDIO]
        header = ["model", "float weights that train", "loss at step 1", f"at step {STEPS}"]
        print(table(header, [training(cases[name]) for name in names]))


if __name__ == "__main__":
    main()
