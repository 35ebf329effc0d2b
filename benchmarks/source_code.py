"""Generated PyTorch code: beside the module that it came from, and beside onnx2torch.

    python benchmarks/source_code.py modules [--compile BACKEND] [NAME...]
    python benchmarks/source_code.py peer [--python PYTHON_WITH_ONNX2TORCH] [CASE_FOLDER...]

`modules` converts transformers' own modules, with seeded weights, and compares gradients and CPU time on one
thread. `peer` converts the corpus in a cold process for each tool; our time includes the check.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import peers
from measure import cold, ratio_text, table

TOLERANCE = 2e-4
ROUNDS = 9
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
DINOV2_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 224, "use_mask_token": False}
MODULES = {
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}),
    "mobilenetv2": ("MobileNetV2ForImageClassification", {"num_labels": 1000}),
    "minilm": ("BertModel", MINILM),
    "dinov2_small": ("Dinov2Model", DINOV2_SMALL),
}

OURS = """
import json, sys
import numpy as np
import nbconvert_kit as nk
model, shapes, samples, folder = sys.argv[1:]
result = nk.load(model, inputs=json.loads(shapes)).convert("torch")
assert result.comparison.verdict == "agrees"
result.save(f"{folder}/net.py")
sample = np.load(samples)
results = result.run({spec.name: sample[f"in:{spec.name}"] for spec in result.inputs})
np.savez(f"{folder}/results.npz", **results)
"""
THEIRS = """
import importlib.util, sys
from unittest import mock
if not importlib.util.find_spec("torchvision"):  # only RoiAlign and NonMaxSuppression need it
    sys.modules["torchvision"] = sys.modules["torchvision.ops"] = mock.Mock()
import numpy as np, onnx, onnx2torch, torch
model, shapes, samples, folder = sys.argv[1:]
proto = onnx.load(model)
module = onnx2torch.convert(proto).eval()
sample = np.load(samples)
feeds = [sample[f"in:{info.name}"] for info in proto.graph.input if f"in:{info.name}" in sample]
with torch.no_grad():
    results = module(*map(torch.from_numpy, feeds))
results = results if isinstance(results, list | tuple) else [results]
np.savez(f"{folder}/results.npz", **{info.name: y for info, y in zip(proto.graph.output, results)})
"""


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-12))


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _attempt(python: object, code: str, case: Path) -> tuple[str, float, float]:
    """ "right", "wrong" or "failed", and the seconds on the clock and of CPU time."""
    shapes = json.dumps(json.loads((case / "case.json").read_text())["inputs"])
    with tempfile.TemporaryDirectory() as folder:
        before = _cpu_seconds_of_children()
        cost = cold([python, "-c", code, case / "model.onnx", shapes, case / "io.npz", folder])
        seconds = cost.seconds, _cpu_seconds_of_children() - before
        if not cost.succeeded:
            return "failed", *seconds
        sample, results = np.load(case / "io.npz"), np.load(Path(folder, "results.npz"))
        expected = {key.removeprefix("out:"): sample[key] for key in sample if key.startswith("out:")}
        are_right = (
            results[name].shape == value.shape and _error(results[name], value) <= TOLERANCE
            for name, value in expected.items()
        )
        return "right" if all(are_right) else "wrong", *seconds


def beside_peer(cases: Sequence[Path], python: object) -> None:
    rows, ratios = [], []
    for case in cases:
        ours, theirs = _attempt(sys.executable, OURS, case), _attempt(python, THEIRS, case)
        rows.append(
            [case.name, *(f"{kind}, {wall:.1f} s, {cpu:.1f} s CPU" for kind, wall, cpu in (ours, theirs))]
        )
        if ours[0] == theirs[0] == "right":
            ratios.append((ours[1] / theirs[1], ours[2] / theirs[2]))
    print(table(["model", "ours", "onnx2torch"], rows))
    wall, cpu = zip(*ratios, strict=True)
    print(f"\nOur time over theirs, where both are right: {ratio_text(wall)}; in CPU time {ratio_text(cpu)}")


def _original(name: str) -> tuple[object, dict[str, object]]:
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, MODULES[name][0])
    module = kind(kind.config_class(**MODULES[name][1]))
    example = {"pixel_values": torch.randn(1, 3, 224, 224)}
    if name == "minilm":
        module.pooler = None
        example = {"input_ids": torch.randint(1000, (1, 64)), "attention_mask": torch.ones(1, 64, dtype=int)}
    with torch.no_grad():
        for parameter in module.parameters():  # so that no two are alike, and none is a round number
            parameter.add_(0.02 * torch.randn_like(parameter))
        for layer in module.modules():  # statistics that keep the activations near one
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.bias.add_(0.5)
        module.train()(**example)
    return module.eval(), example


def _gradients(module: object, output: object) -> dict[bytes, np.ndarray]:
    """By each weight's own numbers, which are all that it shares with its counterpart."""
    import torch

    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
    trained = (parameter for parameter in module.parameters() if parameter.grad is not None)
    return {parameter.detach().numpy().tobytes(): parameter.grad.numpy().ravel() for parameter in trained}


def _time_ratio(ours: Callable[[], object], theirs: Callable[[], object]) -> float:
    def seconds(run: Callable[[], object]) -> float:
        start = time.process_time()
        run()
        return time.process_time() - start

    return statistics.median(seconds(ours) / seconds(theirs) for _ in range(ROUNDS))


def beside_original(name: str, backend: str) -> list[object]:
    import torch

    import nbconvert_kit as nk

    torch.set_num_threads(1)
    original, example = _original(name)
    free = dict.fromkeys(example, 1) if name == "minilm" else None
    converted = nk.load(original, inputs=example, free=free).convert("torch")
    module = converted.native

    def ours(run: Callable[..., object] = module) -> object:
        results = run(*example.values())
        return results[0] if isinstance(results, tuple) else results

    def theirs() -> object:
        return original(**example)[0]

    expected, found = _gradients(original, theirs()), _gradients(module, ours())
    paired = [weight for weight in expected if weight in found]
    share = sum(expected[weight].size for weight in paired) / sum(map(np.size, expected.values()))
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    error = max(np.abs(found[weight] - expected[weight]).max() for weight in paired) / largest
    with torch.no_grad():
        ratio = _time_ratio(ours, theirs)
        compiled = _error(
            ours(torch.compile(module, backend=backend, fullgraph=True)).numpy(), theirs().numpy()
        )
    lines = len(converted.file.code.text.splitlines())
    counts = f"{share:.1%} ({len(paired)} of {len(expected)} tensors)"
    return [name, lines, counts, f"{error:.0e}", f"{ratio:.2f}", f"{compiled:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["modules", "peer"])
    parser.add_argument("chosen", nargs="*")
    parser.add_argument("--compile", default="inductor", help="the back end of torch.compile")
    parser.add_argument("--python", type=Path, help="one that has onnx2torch")
    options = parser.parse_intermixed_args()
    if options.part == "peer":
        cases = list(map(Path, options.chosen)) or peers.corpus()
        beside_peer(cases, options.python or peers.environment("onnx2torch") / "python")
        return
    header = [
        "model",
        "lines",
        "weights with gradients",
        "gradient error",
        "time ratio",
        "error when compiled",
    ]
    print(table(header, [beside_original(name, options.compile) for name in options.chosen or MODULES]))


if __name__ == "__main__":
    main()
