"""Seconds for every feature through the API, the workbench and the command.

    python benchmarks/interfaces.py FOLDER [--size small] [--part sources] [--interface command]

FOLDER keeps the models, which `interface_models.py` builds on the first run. The part "classifier" takes one
ONNX model through the features, and "sources" opens and converts the other kinds of model. Conversions go to
TFLite, unless the row says otherwise.

The API and the workbench each get a new process for each part, and go down its rows, so a row includes the
imports and runtimes that it is the first to need. Every result is also drawn, as a notebook would. Each use
of the command is a new process, which loads its models first. An empty cell has no such step of its own.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import chdir
from itertools import chain
from pathlib import Path
from typing import TypeVar

from measure import cold, cold_python, table

import nbconvert_kit as nk

SIZES = ("small", "large")
PARTS = ("classifier", "sources")
INTERFACES = ("API", "workbench", "command")
PLOTS = ("scatter", "layers", "histogram", "maps")
PROMPT = "the train leaves at"
CACHE_LENGTH = 64

Result = TypeVar("Result")
Features = Iterator[str]
"""Yields the name of each feature as soon as it is done. It runs in the folder of the models."""


def shown(result: Result) -> Result:
    result._repr_html_()
    return result


def classifier_in_api(output: Path) -> Features:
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
    lite.save(output / "float.tflite")
    yield "save"
    comparison = shown(nk.compare(model, lite, layers=True))
    yield "compare by layers"
    for kind in PLOTS:
        comparison.plot(kind)._repr_png_()
    yield "plots"
    nk.report(lite, output / "report.html", comparison)
    yield "report"
    shown(lite.profile())
    yield "profile"
    shown(model.convert("tflite", labels="labels.txt"))
    yield "convert with labels"
    shown(model.convert("tflite", device="gpu"))
    yield "convert for a GPU"
    shown(model.convert("torch")).save(output / "net.py")
    yield "to PyTorch code"
    shown(model.convert("tflite", precision="int8-weights"))
    yield "int8 weights"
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


def sources_in_api(output: Path) -> Features:
    shown(shown(nk.load("darknet.cfg")).convert("tflite"))
    yield "Darknet"
    stateful = shown(nk.load("stateful.keras"))
    shown(shown(stateful.patch(nk.fixes.expose_state())).convert("tflite"))
    yield "Keras with state"
    shown(shown(nk.load("program.pt2", trust=True)).convert("tflite"))
    yield "PyTorch program"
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


def classifier_in_workbench(output: Path) -> Features:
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
    click("save", product="model", path=str(output / "float.tflite"))
    yield "save"
    click("compare", reference="1", layers="on")
    yield "compare by layers"
    for kind in PLOTS:
        click("choose_plot", kind=kind)
    click("choose_plot", kind=PLOTS[0])
    yield "plots"
    click("save", product="report", path=str(output / "report.html"))
    yield "report"
    click("show_tab", name="profile")
    click("profile")
    yield "profile"
    click("convert", labels="labels.txt")
    yield "convert with labels"
    click("choose_device", device="gpu")
    click("convert")
    yield "convert for a GPU"
    click("choose_target", target="torch")
    click("convert")
    click("show_tab", name="code")
    click("save", product="model", path=str(output / "net.py"))
    yield "to PyTorch code"
    click("choose_target", target="tflite")
    click("convert", precision="int8-weights")
    yield "int8 weights"
    click("show_tab", name="tradeoffs")
    click("sweep", targets=["tflite"], precisions=["float32", "float16"])
    yield "trade-offs"
    click("show_tab", name="samples")
    click("choose_samples", path="photos", scale="1/255")
    click("convert", precision="int8")
    yield "int8 from photos"
    click("compare", reference="1", truth="truth.npy")
    yield "scores"
    click("convert", precision="int8", max_error="0.02")
    yield "int8 within a budget"


def sources_in_workbench(output: Path) -> Features:
    click = User().click
    click("load", source="darknet.cfg")
    click("convert")
    yield "Darknet"
    click("load", source="stateful.keras")
    click("apply_recommended")
    click("convert")
    yield "Keras with state"
    click("load", source="program.pt2", trust="on")
    click("convert")
    yield "PyTorch program"
    click("load", source="classifier")
    click("convert")
    yield "Hugging Face classifier"
    click("load", source="language_model", cache_length=str(CACHE_LENGTH))
    click("convert")
    yield "language model"


def classifier_in_command(output: Path) -> Features:
    """There is no edit without a further step, so that row also shows a summary."""
    source, lite, small = "classifier.onnx", output / "float.tflite", output / "small.tflite"
    photos = ("--samples", "photos", "--photos", "scale=1/255")
    yield from commands(
        {
            "summary": ["summary", source],
            "find": ["find", source, "--op", "MatMul"],
            "diagnose": ["diagnose", source, "--to", "tflite"],
            "diagnose for a GPU": ["diagnose", source, "--to", "tflite", "--device", "gpu"],
            "edit": ["summary", source, "--fix", "rename('logits', 'scores')"],
            "convert": ["convert", source, lite],
            "compare by layers": ["compare", source, lite, "--layers"],
            "report": ["compare", source, lite, "--report", output / "report.html"],
            "profile": ["profile", lite],
            "convert with labels": ["convert", source, small, "--labels", "labels.txt"],
            "convert for a GPU": ["convert", source, small, "--device", "gpu"],
            "to PyTorch code": ["convert", source, output / "net.py", "--to", "torch"],
            "int8 weights": ["convert", source, small, "--precision", "int8-weights"],
            "trade-offs": ["tradeoffs", source, "--to=tflite", "--precision=float32", "--precision=float16"],
            "int8 from photos": ["convert", source, small, "--precision", "int8", *photos],
            "scores": ["compare", source, small, *photos, "--truth", "truth.npy"],
            "int8 within a budget": [
                "convert",
                source,
                small,
                "--precision=int8",
                "--max-error=0.02",
                *photos,
            ],
            "combine": ["combine", f"first={lite}", f"second={lite}", small],
        }
    )


def sources_in_command(output: Path) -> Features:
    lite = output / "model.tflite"
    yield from commands(
        {
            "Darknet": ["convert", "darknet.cfg", lite],
            "Keras with state": ["convert", "stateful.keras", lite, "--fix", "expose_state"],
            "PyTorch program": ["convert", "program.pt2", lite, "--trust"],
            "Hugging Face classifier": ["convert", "classifier", lite],
            "language model": ["convert", "language_model", lite, "--cache-length", CACHE_LENGTH],
            "generate": ["generate", lite, "--tokenizer", "language_model", "--prompt", PROMPT],
        }
    )


def commands(arguments_by_feature: dict[str, list[object]]) -> Features:
    program = [sys.executable, "-c", "import sys, nbconvert_kit.cli as cli; sys.exit(cli.main())"]
    for feature, arguments in arguments_by_feature.items():
        cost = cold([*program, *arguments])
        if not cost.succeeded:
            raise RuntimeError(cost.output[-2000:])
        yield feature


def print_seconds(part: str, interface: str, models: str) -> None:
    features = globals()[f"{part}_in_{interface.lower()}"]
    seconds = {}
    with tempfile.TemporaryDirectory() as output, chdir(models):
        start = time.perf_counter()
        for feature in features(Path(output)):
            seconds[feature] = time.perf_counter() - start
            start = time.perf_counter()
    print(json.dumps(seconds))


def in_new_process(code: str, *arguments: object) -> str:
    """The last line that the code prints. It can import this folder's scripts."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).resolve().parent)!r})"
    return cold_python(f"{start}; {code}", *arguments).output.rstrip().rpartition("\n")[2]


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
                column.update(json.loads(in_new_process(code, part, interface, models)))

    rows = []
    for feature in dict.fromkeys(chain.from_iterable(columns.values())):
        cells = [f"{column[feature]:.2f}" if feature in column else "" for column in columns.values()]
        rows.append([feature, *cells])
    print(table(["seconds", *columns], rows))


if __name__ == "__main__":
    main()
