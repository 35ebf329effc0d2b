"""How much a lower precision loses in LiteRT, against ai-edge-quantizer. Both get the same float32 file.

    python benchmarks/shrinking.py int8 --public FOLDER [--only NAME ...] [--retime]
    python benchmarks/shrinking.py int4

int8: each output's RMS error over its standard deviation, on crops that calibration never saw. FOLDER holds
the public models that shrinking_models.py names. Times are of a new process, and ours leaves out the check,
which the peer doesn't have. int4: the perplexity that SmolLM2-135M loses, against each of the peer's methods.

The float32 results, and the peer's files and times, are kept for the next run.
"""

import argparse
import functools
import json
import math
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import shrinking_language as language
from ai_edge_litert.interpreter import Interpreter
from measure import cold, cold_python, ratio_text, table
from peers import CACHE, corpus, environment
from shrinking_models import MODELS

import nbconvert_kit as nk

Arrays = dict[str, np.ndarray]

PEER_METHODS = ("OCTAV", "OSCAR", "GPTQ")
"""Its plain least-to-greatest recipe is left out: OCTAV starts from that, and lowers its error."""
OURS = """
import sys, numpy as np, nbconvert_kit as nk
source, stacks, result, precision = sys.argv[1:]
[(name, stack)] = np.load(stacks).items()
samples = [{name: sample} for sample in stack]
nk.load(source).convert("tflite", precision=precision, samples=samples, check=False).save(result)
"""


def samples_in(path: Path) -> list[Arrays]:
    [(name, stack)] = np.load(path).items()
    return [{name: sample} for sample in stack]


def opened(path: Path) -> Callable[[Arrays], Arrays]:
    """The file as a function of real numbers, on one thread. The peer's takes and gives int8."""
    runner = Interpreter(str(path)).get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()

    def call(sample: Arrays) -> Arrays:
        feeds = dict(sample)
        for name, details in inputs.items():
            if details["dtype"] == np.int8:
                scale, zero_point = details["quantization"]
                feeds[name] = (np.rint(sample[name] / scale) + zero_point).clip(-128, 127).astype(np.int8)
        results = runner(**feeds)
        for name, details in outputs.items():
            if details["dtype"] == np.int8:
                scale, zero_point = details["quantization"]
                results[name] = (results[name].astype(np.float32) - zero_point) * scale
        return results

    return call


def results_of(path: Path, samples: list[Arrays]) -> Arrays:
    runs = list(map(opened(path), samples))
    return {name: np.stack([run[name] for run in runs]) for name in runs[0]}


def error(expected: Arrays, actual: Arrays) -> float:
    shares = [np.sqrt(np.mean((actual[name] - value) ** 2)) / value.std() for name, value in expected.items()]
    return float(np.mean(shares))


def latencies(paths: list[Path], sample: Arrays, rounds: int = 9) -> list[float]:
    """The files take turns, so that a busy moment hits all. Rounding the input counts for each."""
    calls, best = [opened(path) for path in paths], [math.inf] * len(paths)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.thread_time()
            call(sample)
            best[index] = min(best[index], time.thread_time() - start)
    return best


def kept(path: Path, measure: Callable[[], float], *, again: bool = False) -> float:
    if again or not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def run_peer(folder: Path, result: Path, recipe: str) -> float:
    script = Path(__file__).with_name("shrinking_peer.py")
    files = (folder / "float32.tflite", folder / "calibration.npz", result)
    cost = cold([environment("ai-edge-quantizer") / "python", script, *files, recipe])
    if not cost.succeeded:
        raise RuntimeError(cost.output[-2000:])
    return cost.seconds


def run_ours(folder: Path, result: Path, precision: str) -> float:
    return cold_python(OURS, folder / "float32.tflite", folder / "calibration.npz", result, precision).seconds


def prepared(name: str, public: Path) -> Path:
    model, folder = MODELS[name], CACHE / "shrinking" / name
    if not (folder / "reference.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = public / model.path
        if not source.exists():
            source = corpus()[0].parent / model.path
        loaded = nk.load(source, inputs={model.input: model.shape})
        loaded.convert("tflite", tune=False, check=False).save(folder / "float32.tflite")
        np.savez(folder / "calibration.npz", **{model.input: model.samples(judged=False)})
        np.savez(folder / "judged.npz", **{model.input: model.samples(judged=True)})
        reference = results_of(folder / "float32.tflite", samples_in(folder / "judged.npz"))
        np.savez(folder / "reference.npz", **reference)
    return folder


def int8_figures(folder: Path, *, retime: bool) -> list[tuple[float, float]]:
    """The error, size, latency and time, each as ours and the peer's."""
    ours, peer = folder / "ours.tflite", folder / "peer.tflite"
    samples, reference = samples_in(folder / "judged.npz"), dict(np.load(folder / "reference.npz"))
    peer_seconds = kept(folder / "peer_seconds.json", lambda: run_peer(folder, peer, "int8"), again=retime)
    peer_error = kept(folder / "peer_error.json", lambda: error(reference, results_of(peer, samples)))
    seconds = run_ours(folder, ours, "int8")
    latency, peer_latency = latencies([ours, peer], samples[0])
    return [
        (error(reference, results_of(ours, samples)), peer_error),
        (ours.stat().st_size / 1e6, peer.stat().st_size / 1e6),
        (latency * 1e3, peer_latency * 1e3),
        (seconds, peer_seconds),
    ]


def compare_int8(names: list[str], public: Path, *, retime: bool) -> str:
    rows, ratios = [], []
    for name in names:
        figures = int8_figures(prepared(name, public), retime=retime)
        ratios.append([ours / peer for ours, peer in figures])
        rows.append([name, *(f"{ours:.3g} / {peer:.3g}" for ours, peer in figures)])
        print(*rows[-1], sep="   ", flush=True)
    rows.append(["ours over the peer's", *map(ratio_text, zip(*ratios, strict=True))])
    return table(["ours / the peer's", "error", "MB", "latency, ms", "seconds to quantize"], rows)


def perplexity(path: Path) -> float:
    call, losses = opened(path), []
    for sample in samples_in(path.with_name("judged.npz")):
        [logits] = call(sample).values()
        losses.append(language.cross_entropy(logits, sample["ids"]))
    return math.exp(np.mean(losses))


def int4_perplexities(folder: Path) -> Iterator[tuple[Path, float]]:
    """The peer's files, and then ours."""
    for method in PEER_METHODS:
        path = folder / f"peer_{method}.tflite"
        if not path.exists():
            run_peer(folder, path, method)
        yield path, kept(path.with_suffix(".json"), functools.partial(perplexity, path))
    run_ours(folder, folder / "ours.tflite", "int4-weights")
    yield folder / "ours.tflite", perplexity(folder / "ours.tflite")


def compare_int4() -> str:
    folder = CACHE / "shrinking" / "smollm2"
    source = folder / "float32.tflite"
    if not source.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "calibration.npz", ids=language.passages(judged=False))
        np.savez(folder / "judged.npz", ids=language.passages(judged=True))
        language.export(source)
    exact = kept(source.with_suffix(".json"), functools.partial(perplexity, source))
    found = [(source, exact), *int4_perplexities(folder)]
    best_loss = min(value for _, value in found[1:-1]) - exact
    rows = [
        (path.stem, f"{path.stat().st_size / 1e6:.1f}", f"{value:.2f}", f"{(value - exact) / best_loss:.2f}")
        for path, value in found
    ]
    return table(["file", "MB", "perplexity", "loss over the peer's least"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("precision", choices=["int8", "int4"])
    parser.add_argument("--public", type=Path, default=CACHE / "public")
    parser.add_argument("--only", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--retime", action="store_true", help="run the peer again, for its time")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*not confirmed")
    if options.precision == "int4":
        print(compare_int4())
    else:
        print(compare_int8(options.only, options.public, retime=options.retime))


if __name__ == "__main__":
    main()
