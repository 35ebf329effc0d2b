"""Seconds for every feature through the API, the workbench and the command.

    python benchmarks/interfaces.py FOLDER [--size small] [--part sources] [--interface command]

FOLDER keeps the models, which `interface_models.py` builds on the first run. The part "classifier" takes one
ONNX model through the features. The part "sources" opens and converts the other kinds of model, and takes a
convolutional one to the integer devices. Conversions go to TFLite, unless the row says otherwise.

The API and the workbench each get a new process for each part, and go down its rows, so a row includes the
imports and runtimes that it is the first to need. Every result is also drawn, as a notebook would. Each use
of the command is a new process, which loads its models first. An empty cell has no such step of its own.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import chdir
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
from measure import table

import nbconvert_kit as nk

SIZES = ("small", "large")
PARTS = ("classifier", "sources")
INTERFACES = ("API", "workbench", "command")
PLOTS = ("scatter", "layers", "histogram", "maps")
PROMPT = "the train leaves at"
CACHE_LENGTH = 64
SCRIPT_INPUTS = {"input": [1, 3, 32, 32]}
PHOTOS = "--samples photos --photos scale=1/255"
OLDER_FORMATS = {
    "TensorFlow.js": "tfjs.json",
    "MXNet": "mxnet-symbol.json",
    "Caffe": "caffe.prototxt",
    "Darknet": "darknet.cfg",
}
"""The last one goes on to the devices."""
UNCHECKED = 3
"""The exit status of a conversion that is saved but unchecked, as from MXNet, which has no runtime."""

Result = TypeVar("Result")
Features = Iterator[str]
"""Yields the name of each feature as soon as it is done. It runs in the folder of the models."""


def shown(result: Result) -> Result:
    result._repr_html_()
    return result


def classifier_in_api() -> Features:
    model = shown(nk.load("classifier.onnx"))
    yield "load"
    shown(model.summary())
    yield "summary"
    shown(model.find(op="MatMul"))
    yield "find"
    shown(model.view())
    yield "view"
    shown(model.diagnose("tflite"))
    yield "diagnose"
    shown(model.diagnose("tflite", device="gpu"))
    yield "diagnose for a GPU"
    shown(model.patch(nk.fixes.rename("logits", "scores")))
    yield "edit"
    lite = shown(model.convert("tflite"))
    yield "convert"
    lite.save("output/float.tflite")
    yield "save"
    comparison = shown(nk.compare(model, lite, layers=True))
    yield "compare by layers"
    for kind in PLOTS:
        comparison.plot(kind)._repr_png_()
    yield "plots"
    nk.report(lite, "output/report.html", comparison)
    yield "report"
    shown(lite.profile())
    yield "profile"
    shown(nk.compare(nk.recorded(np.load("recorded_input.npy"), np.load("recorded_output.npy")), lite))
    yield "recorded results"
    shown(model.convert("tflite", labels="labels.txt"))
    yield "convert with labels"
    shown(model.convert("tflite", device="gpu"))
    yield "convert for a GPU"
    shown(model.convert("tensorrt"))
    yield "to TensorRT"
    shown(model.convert("torch")).save("output/net.py")
    yield "to PyTorch code"
    shown(model.convert("keras")).save("output/keras_net.py")
    yield "to Keras code"
    shown(model.convert("tflite", precision="int8-weights"))
    yield "int8 weights"
    shown(model.convert("tflite", precision="int4-weights"))
    yield "int4 weights"
    shown(nk.tradeoffs(model, "tflite", ("float32", "float16")))
    yield "trade-offs"
    photos = nk.photos("photos", scale=1 / 255)
    small = shown(model.convert("tflite", precision="int8", samples=photos))
    yield "int8 from photos"
    shown(nk.compare(model, small, photos, truth="truth.npy"))
    yield "scores"
    shown(model.convert("tflite", precision="int8", samples=photos, max_error=0.02))
    yield "int8 within a budget"
    shown(nk.combine(first=lite, second=lite))
    yield "combine"


def sources_in_api() -> Features:
    for feature, path in OLDER_FORMATS.items():
        model = shown(nk.load(path))
        shown(model.convert("tflite"))
        yield feature
    photos = nk.photos("photos", scale=1 / 255)
    shown(model.convert("tflite", device="npu", samples=photos)).save("output/integer.tflite")
    yield "convert for an NPU"
    shown(model.convert("tflite", device="micro", samples=photos))
    yield "convert for a microcontroller"
    shown(shown(nk.load("output/integer.tflite")).convert("onnx"))
    yield "quantized TFLite to ONNX"
    stateful = shown(nk.load("stateful.keras"))
    shown(shown(stateful.patch(nk.fixes.expose_state())).convert("tflite"))
    yield "Keras with state"
    shown(shown(nk.load("program.pt2", trust=True)).convert("tflite"))
    yield "PyTorch program"
    shown(shown(nk.load("script.pt", inputs=SCRIPT_INPUTS, trust=True)).convert("tflite"))
    yield "TorchScript"
    shown(shown(nk.load("classifier")).convert("tflite"))
    yield "Hugging Face classifier"
    lite = shown(shown(nk.load("language_model", cache_length=CACHE_LENGTH)).convert("tflite"))
    yield "language model"
    nk.generate(lite, lite.preprocess(PROMPT))
    yield "generate"


class User:
    """Sends a workbench what its page would, and waits for each step."""

    def __init__(self) -> None:
        self.bench = nk.workbench()

    def click(self, action: str, **values: object) -> None:
        self.bench._panels["status"]._handle_custom_msg({"action": action, "values": values}, [])
        for thread in threading.enumerate():
            if thread.name == "workbench step":
                thread.join()
        message = self.bench._session.message
        if message and message.failed:
            raise RuntimeError(message.text)


def classifier_in_workbench() -> Features:
    """Opening a model shows its summary and its graph, and a check is shown with its first plot."""
    user = User()
    click = user.click
    click("load", source="classifier.onnx")
    yield "load"
    click("search", query="MatMul")
    yield "find"
    click("show_tab", name="findings")
    click("diagnose")
    yield "diagnose"
    click("choose_device", device="gpu")
    click("diagnose")
    click("choose_device", device="")
    yield "diagnose for a GPU"
    titles = [offer.title for offer in nk.fixes.offers(user.bench.model, "logits")]
    click("edit", subject="logits", offer=titles.index("Rename"), texts={"new": "scores"})
    yield "edit"
    click("convert", source="1")
    yield "convert"
    click("save", product="model", path="output/float.tflite")
    yield "save"
    click("compare", reference="1", layers="on")
    yield "compare by layers"
    for kind in PLOTS:
        click("choose_plot", kind=kind)
    click("choose_plot", kind=PLOTS[0])
    yield "plots"
    click("save", product="report", path="output/report.html")
    yield "report"
    click("show_tab", name="profile")
    click("profile")
    yield "profile"
    click("convert", labels="labels.txt")
    yield "convert with labels"
    click("choose_device", device="gpu")
    click("convert")
    yield "convert for a GPU"
    click("choose_target", target="tensorrt")
    click("convert")
    yield "to TensorRT"
    click("choose_target", target="torch")
    click("convert")
    click("show_tab", name="code")
    click("save", product="model", path="output/net.py")
    yield "to PyTorch code"
    click("choose_target", target="keras")
    click("convert")
    click("show_tab", name="code")
    click("save", product="model", path="output/keras_net.py")
    yield "to Keras code"
    click("choose_target", target="tflite")
    click("convert", precision="int8-weights")
    yield "int8 weights"
    click("convert", precision="int4-weights")
    yield "int4 weights"
    click("show_tab", name="tradeoffs")
    click("measure_tradeoffs", targets=["tflite"], precisions=["float32", "float16"])
    yield "trade-offs"
    click("show_tab", name="samples")
    click("choose_samples", path="photos", scale="1/255")
    click("convert", precision="int8")
    yield "int8 from photos"
    click("compare", reference="1", truth="truth.npy")
    yield "scores"
    click("convert", precision="int8", max_error="0.02")
    yield "int8 within a budget"


def sources_in_workbench() -> Features:
    click = User().click
    for feature, path in OLDER_FORMATS.items():
        click("load", source=path)
        click("convert")
        yield feature
    click("choose_samples", path="photos", scale="1/255")
    click("choose_device", device="npu")
    click("convert")
    click("save", product="model", path="output/integer.tflite")
    yield "convert for an NPU"
    click("choose_device", device="micro")
    click("convert")
    yield "convert for a microcontroller"
    click("choose_samples")
    click("load", source="output/integer.tflite")
    click("choose_target", target="onnx")
    click("convert")
    click("choose_target", target="tflite")
    yield "quantized TFLite to ONNX"
    click("load", source="stateful.keras")
    click("apply_recommended")
    click("convert")
    yield "Keras with state"
    click("load", source="program.pt2", trust="on")
    click("convert")
    yield "PyTorch program"
    click("load", source="script.pt", inputs=str(SCRIPT_INPUTS), trust="on")
    click("convert")
    yield "TorchScript"
    click("load", source="classifier")
    click("convert")
    yield "Hugging Face classifier"
    click("load", source="language_model", cache_length=str(CACHE_LENGTH))
    click("convert")
    yield "language model"


def classifier_in_command() -> Features:
    source, lite = "classifier.onnx", "output/float.tflite"
    convert = f"convert {source} output/other.tflite"
    return commands(
        {
            "summary": f"summary {source}",
            "find": f"find {source} --op MatMul",
            "diagnose": f"diagnose {source} --to tflite",
            "diagnose for a GPU": f"diagnose {source} --to tflite --device gpu",
            "edit": f"""patch {source} output/edited.onnx --fix "rename('logits', 'scores')" """,
            "convert": f"convert {source} {lite}",
            "compare by layers": f"compare {source} {lite} --layers",
            "report": f"compare {source} {lite} --report output/report.html",
            "profile": f"profile {lite}",
            "recorded results": f"check {lite} --recorded recorded_input.npy recorded_output.npy",
            "convert with labels": f"{convert} --labels labels.txt",
            "convert for a GPU": f"{convert} --device gpu",
            "to TensorRT": f"convert {source} output/tensorrt.onnx --to tensorrt",
            "to PyTorch code": f"convert {source} output/net.py --to torch",
            "to Keras code": f"convert {source} output/keras_net.py --to keras",
            "int8 weights": f"{convert} --precision int8-weights",
            "int4 weights": f"{convert} --precision int4-weights",
            "trade-offs": f"tradeoffs {source} --to tflite --precision float32 --precision float16",
            "int8 from photos": f"{convert} --precision int8 {PHOTOS}",
            "scores": f"compare {source} output/other.tflite {PHOTOS} --truth truth.npy",
            "int8 within a budget": f"{convert} --precision int8 --max-error 0.02 {PHOTOS}",
            "combine": f"combine first={lite} second={lite} output/both.tflite",
        }
    )


def sources_in_command() -> Features:
    lite, integer = "output/model.tflite", "output/integer.tflite"
    lines = {feature: f"convert {path} {lite}" for feature, path in OLDER_FORMATS.items()}
    lines |= {
        "convert for an NPU": f"convert darknet.cfg {integer} --device npu {PHOTOS}",
        "convert for a microcontroller": f"convert darknet.cfg {lite} --device micro {PHOTOS}",
        "quantized TFLite to ONNX": f"convert {integer} output/integer.onnx",
        "Keras with state": f"convert stateful.keras {lite} --expose-state",
        "PyTorch program": f"convert program.pt2 {lite} --trust",
        "TorchScript": f"convert script.pt {lite} --trust --input input=1,3,32,32",
        "Hugging Face classifier": f"convert classifier {lite}",
        "language model": f"convert language_model {lite} --cache-length {CACHE_LENGTH}",
        "generate": f"generate {lite} --tokenizer language_model --prompt '{PROMPT}'",
    }
    return commands(lines)


def commands(line_by_feature: dict[str, str]) -> Features:
    for feature, line in line_by_feature.items():
        in_new_process("from nbconvert_kit.cli import main; sys.exit(main())", *shlex.split(line))
        yield feature


def print_seconds(part: str, interface: str, models: str) -> None:
    features = globals()[f"{part}_in_{interface.lower()}"]
    seconds = {}
    with chdir(models):
        shutil.rmtree("output", ignore_errors=True)
        start = time.perf_counter()
        for feature in features():
            seconds[feature] = time.perf_counter() - start
            start = time.perf_counter()
        shutil.rmtree("output")
    print(json.dumps(seconds))


def in_new_process(code: str, *arguments: object) -> str:
    """The last line that the code prints. It can import this folder's scripts."""
    start = f"import sys; sys.path.append({str(Path(__file__).resolve().parent)!r})"
    command = [sys.executable, "-c", f"{start}; {code}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, UNCHECKED):
        raise RuntimeError(f"{arguments} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout.rstrip().rpartition("\n")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    for flag, choices in (("--size", SIZES), ("--part", PARTS), ("--interface", INTERFACES)):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    options = parser.parse_args()

    columns: dict[str, dict[str, float]] = {}
    for size in options.size:
        models = options.folder.resolve() / size
        if not models.exists():
            in_new_process("import interface_models; interface_models.write(*sys.argv[1:])", size, models)
        for interface in options.interface:
            column = columns[f"{size}: {interface}"] = {}
            for part in options.part:
                code = "import interfaces; interfaces.print_seconds(*sys.argv[1:])"
                seconds = json.loads(in_new_process(code, part, interface, models))
                print(f"{size}, {interface}, {part}: {sum(seconds.values()):.0f} s", file=sys.stderr)
                column.update(seconds)

    rows = []
    for feature in dict.fromkeys(chain.from_iterable(columns.values())):
        cells = [f"{column[feature]:.2f}" if feature in column else "" for column in columns.values()]
        rows.append([feature, *cells])
    print(table(["seconds", *columns], rows))


if __name__ == "__main__":
    main()
