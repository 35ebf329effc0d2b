"""How much smaller and faster the corpus's image models get in LiteRT, within an error budget.

    python benchmarks/error_budget.py [--max-error 0.1] [--precision int8] [--only NAME ...]

Each model gets crops of the picture stored with its case: half calibrate it and half judge it.
"""

import argparse
import json
import time

import numpy as np
from measure import ratio_text, table
from peers import corpus

import nbconvert_kit as nk
from nbconvert_kit.formats import registry

SAMPLES = 16
ROUNDS = 3


def crops(picture: np.ndarray) -> list[np.ndarray]:
    """Enlarged parts of an NCHW picture, every other pair mirrored."""
    random, made = np.random.default_rng(0), []
    for number in range(SAMPLES):
        share = random.uniform(0.6, 1.0)
        rows, columns = (
            (random.uniform(0, 1 - share) * size + np.arange(size) * share).astype(int)
            for size in picture.shape[2:]
        )
        made.append(picture[:, :, rows][:, :, :, columns[:: -1 if number & 2 else 1]].copy())
    return made


def speed_up(full: nk.Model, small: nk.Model, sample: dict[str, np.ndarray]) -> float:
    """The two take turns, so that a busy moment hits both."""
    times = np.array(
        [[registry.runtime(model.file).latency(sample) for model in (full, small)] for _ in range(ROUNDS)]
    )
    return float(times[:, 0].min() / times[:, 1].min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--max-error", type=float, default=0.1)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    rows, ratios = [], []
    for folder in corpus():
        case = json.loads((folder / "case.json").read_text())
        name, shape = next(iter(case["inputs"].items()))
        if len(shape) != 4 or folder.name not in (options.only or [folder.name]):
            continue
        model = nk.load(folder / case["model"], inputs=case["inputs"])
        samples = [{name: crop} for crop in crops(np.load(folder / "io.npz")[f"in:{name}"])]
        # The smallest float32 file sets the size to beat, and the fastest one the speed.
        plain, tuned = (model.convert("tflite", tune=tune, check=False) for tune in (False, True))
        start = time.perf_counter()
        small = model.convert(
            "tflite", precision=options.precision, samples=samples, max_error=options.max_error
        )
        seconds = time.perf_counter() - start
        ratios.append((plain.file.size / small.file.size, speed_up(tuned, small, samples[0])))
        figures = (
            *(f"{ratio:.2f}" for ratio in ratios[-1]),
            f"{small.comparison.error:.3f}",
            f"{seconds:.0f}",
        )
        rows.append((folder.name, *figures))
        print(*rows[-1], *small.history[-1].notes, flush=True)
    rows.append(("all", *map(ratio_text, zip(*ratios, strict=True)), "", ""))
    print(table(("model", "times smaller", "times faster", "error", "seconds to convert"), rows))


if __name__ == "__main__":
    main()
