"""A PyTorch module to TFLite beside litert-torch: cold time, memory, and the speed of the converted model.

    python benchmarks/torch_to_tflite.py [NAME...]

The time runs from a built module to a saved file. It includes the converter's imports, and our checks.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import other_models
import peers
from ai_edge_litert.interpreter import Interpreter
from measure import cold, ratio_text, table
from to_tflite import TOLERANCE, median_milliseconds

PROGRAM = """
import sys, time
folder, who, name, out = sys.argv[1:]
sys.path.append(folder)
import numpy, other_models, torch
module, example = other_models.build(name)
with torch.no_grad():
    expected = module(example)
status = open("/proc/self/status").read()  # getrusage would give the parent's peak if that is higher
floor = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
numpy.savez(out, example=example, expected=expected, floor=floor)
start = time.perf_counter()
if who == "peer":
    import litert_torch
    litert_torch.convert(module, (example,)).export(out)
else:
    import nbconvert_kit as nk
    result = nk.load(module, inputs=example).convert("tflite")
    assert result.conversion_check.verdict == "agrees", result.conversion_check
    result.save(out)
print("\\nseconds", time.perf_counter() - start)
"""
GOALS = {
    "cold time, s": 0.25,
    "peak memory, MB": 0.5,
    "of that, more than PyTorch and the module need": "",
    "in LiteRT on one thread, ms": 0.9,
    "on two, ms": 0.9,
}


class Conversion(NamedTuple):
    seconds: float
    megabytes: float
    added_megabytes: float
    """Above the peak of the same process before the converter was imported."""


def converted(who: str, name: str, out: Path) -> Conversion:
    python = peers.environment("litert-torch") / "python" if who == "peer" else sys.executable
    cost = cold([python, "-c", PROGRAM, Path(__file__).parent, who, name, out])
    if not cost.succeeded:
        raise RuntimeError(f"{who} fails: {cost.output[-300:]}")
    floor = np.load(f"{out}.npz")["floor"]
    return Conversion(cost.printed_seconds[0], cost.megabytes, cost.megabytes - floor)


def loaded(path: Path, threads: int) -> Interpreter:
    """Each file is held to its own module: the two versions of transformers may draw other weights."""
    arrays = np.load(f"{path}.npz")
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    [port] = interpreter.get_input_details()
    interpreter.set_tensor(port["index"], arrays["example"].astype(port["dtype"]))  # the peer's ids are int32
    interpreter.invoke()
    found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    if not np.abs(found - arrays["expected"]).max() <= TOLERANCE * np.abs(arrays["expected"]).max():
        raise RuntimeError(f"{path.name} is wrong")
    return interpreter


def measure(name: str, folder: Path) -> list[tuple[float, float]]:
    """For each of the goals, our figure and the peer's."""
    ours, peer = folder / "ours.tflite", folder / "peer.tflite"
    figures = list(zip(converted("ours", name, ours), converted("peer", name, peer), strict=True))
    for threads in (1, 2):
        figures.append(median_milliseconds([loaded(ours, threads), loaded(peer, threads)]))
    return figures


def main(names: list[str]) -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            try:
                rows[name] = measure(name, Path(scratch))
            except RuntimeError as error:
                print(f"{name} is left out: {error}")
    details = [[name, *(f"{ours:,.1f} / {peer:,.1f}" for ours, peer in row)] for name, row in rows.items()]
    ratios = [ratio_text(ours / peer for ours, peer in column) for column in zip(*rows.values(), strict=True)]
    print(table(["ours / litert-torch", *GOALS], [*details, ["ratio", *ratios], ["goal", *GOALS.values()]]))


if __name__ == "__main__":
    main(sys.argv[1:] or list(other_models.HELD_OUT))
