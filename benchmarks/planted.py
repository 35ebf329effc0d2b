"""How often `compare` names the layer in which a fault was planted, in files converted, saved and reloaded.

python benchmarks/planted.py [TRIALS] [FIRST_SEED]
"""

import sys
from collections import Counter
from itertools import cycle
from pathlib import Path

from measure import table

import nbconvert_kit as nk

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.planted import FILE_NAMES, planted, reloaded

COLUMNS = ("trials", "right layer", "right cause", "clean conversions with an alarm")


def trial(seed: int, target: str) -> list[bool]:
    clean, faulty, kind, layer = planted(seed)
    found = nk.compare(clean, reloaded(faulty, target), layers=True).first_divergence
    is_right = found is not None and found.name == layer
    if not is_right:
        print(f"seed {seed}, {target}: {kind} planted in {layer}. {found}")
    sound = nk.compare(clean, reloaded(clean, target), layers=True)
    is_alarm = sound.verdict != "agrees" or sound.first_divergence is not None
    return [True, is_right, is_right and kind in found.cause, is_alarm]


def main(trials: int = 100, first_seed: int = 0) -> int:
    counts: Counter[tuple[str, str]] = Counter()
    for seed, target in zip(range(first_seed, first_seed + trials), cycle(FILE_NAMES)):
        for column, outcome in zip(COLUMNS, trial(seed, target), strict=True):
            counts[target, column] += outcome
            counts["all", column] += outcome
    rows = [[target, *(counts[target, column] for column in COLUMNS)] for target in (*FILE_NAMES, "all")]
    print(table(["target", *COLUMNS], rows))
    return int(counts["all", COLUMNS[1]] < 0.95 * trials or counts["all", COLUMNS[3]] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
