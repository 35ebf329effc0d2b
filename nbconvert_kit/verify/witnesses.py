"""Runs the reference again on inputs that have moved by a rounding error.

What it can't keep still itself is no fault of the candidate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nbconvert_kit.core.edits import SetWeight
from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.op_categories import (
    COMPARES,
    LOOKUPS,
    MOVES_VALUES,
    ROUNDS_VALUES,
    kind,
    readers,
    source_of,
)
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats import registry
from nbconvert_kit.verify import long_means
from nbconvert_kit.verify.kept_results import kept_results
from nbconvert_kit.verify.runner import Runner

ROUNDING = 1e-6
"""What float32's rounding adds up to within a few layers, relative to a value."""
COARSE_ROUNDING = {"float16": 1e-3, "int8": 1e-2, "int4": 1e-2}
FLIPPED_SHARE, FEWEST_FLIPS = 0.02, 8
"""Of the values of an 8-bit input, which move by whole steps."""
_NARROW_TYPES = ("int8", "uint8", "int4", "uint4")
_EXPANDS_TABLE = MOVES_VALUES | {"dequantize", "dequantizelinear", "sub", "mul"}

# A seed that comes twice moves the inputs both ways, so that every value on an edge crosses it.
ROUNDS = (
    ((10, 0), (-10, 0)),
    ((1, 1), (1, 2), (1, 3)),
    ((1, 4), (1, 5), (1, 6), (1, 7), (1, 8), (1, 9), (10, 10), (-10, 10)),
)
"""The strength and the seed of each run. Most questions are settled by the first round."""

Move = tuple[float, int]
"""How far the inputs are moved, relative to themselves, and the seed of the directions."""


@dataclass(frozen=True)
class Witness:
    value: Array
    strength: float
    """How many times the size of a rounding error the inputs were moved."""


def jittered(sample: Feeds, size: float, seed: int) -> Feeds:
    """Each value moved by up to `size` of itself."""
    random = np.random.default_rng(seed)
    return {name: _moved(value, size, random) for name, value in sample.items()}


def _moved(value: Array, size: float, random: np.random.Generator) -> Array:
    if value.size <= 1:
        return value  # a setting, which both models read exactly
    if value.dtype.kind in "iu" and value.dtype.itemsize == 1 and abs(size) >= COARSE_ROUNDING["int8"]:
        # A few flips set off all the later ones. More would add noise that the model doesn't have.
        is_flipped = random.random(value.shape) < max(FLIPPED_SHARE, FEWEST_FLIPS / value.size)
        steps = is_flipped * random.choice([-1, 1], value.shape)
        limits = np.iinfo(value.dtype)
        return np.clip(value + steps, limits.min, limits.max).astype(value.dtype)
    if value.dtype.kind != "f":
        return value
    noise = size * random.uniform(-1, 1, value.shape)
    if not value.any():
        return np.asarray(noise, value.dtype)
    is_mask = np.array_equal(value, value.astype(bool))
    return value if is_mask else np.asarray(value * (1 + noise), value.dtype)


class Witnesses:
    """For one sample. Each round of runs is made when it is first asked for, and serves all tensors."""

    def __init__(
        self,
        reference: Runner,
        sample: Feeds,
        tensors: Sequence[str] | None = None,
        decode: Callable[[Results], Results] = dict,
    ) -> None:
        """`decode` turns quantized results into the numbers that are compared."""
        self._decode = decode
        self._reference = reference
        self._sample = sample
        self._tensors = tensors
        self._runs: dict[tuple[float, int], list[tuple[Results, float]]] = {}

    def of(self, name: str, size: float, round: int) -> list[Witness]:
        if (size, round) not in self._runs:
            self._runs[size, round] = self._run(size, ROUNDS[round])
        return [
            Witness(results[name], strength)
            for results, strength in self._runs[size, round]
            if name in results
        ]

    def with_precise_means(self, name: str, expected: Array) -> list[Witness]:
        """`expected` is the reference's own result."""
        shift = self._shifts_by_means.get(name)
        return [] if shift is None or shift.shape != expected.shape else [Witness(expected + shift, 1)]

    @cached_property
    def _shifts_by_means(self) -> Results:
        return long_means.shifts(self._reference.repaired, self._sample, self._tensors)

    def repeated(self, name: str) -> list[Array]:
        """Two more runs on the very same inputs."""
        with attempt():
            return [results[name] for results in self._reference.run([self._sample] * 2, self._tensors)]
        return []

    def as_users_run_it(self, name: str) -> list[Array]:
        """With the runtime's optimizer, which may swap simulated int8 for integer kernels."""
        if self._tensors is None:
            with attempt():
                return [self._decode(self._reference.repaired.run_saved([self._sample])[0])[name]]
        return []

    def _run(self, size: float, plan: Sequence[tuple[int, int]]) -> list[tuple[Results, float]]:
        moves = [(strength * size, seed) for strength, seed in plan]
        strengths = [abs(strength) for strength, _ in plan]
        unmoved = self._reference.key_of(self._sample, self._tensors)
        with attempt():
            kept = kept_results(self._reference.file)
            results = kept.recall(moves, lambda move: (unmoved, move), self._run_moved)
            return list(zip(map(self._decode, results), strengths, strict=True))
        return []

    def _run_moved(self, moves: Sequence[Move]) -> list[Results]:
        exact = {name: value for name, value in self._sample.items() if self._is_tested_zeros(name)}
        samples = [{**jittered(self._sample, size, seed), **exact} for size, seed in moves]
        if any(samples[0][name] is not value for name, value in self._sample.items()):
            return self._reference.run(samples, self._tensors)
        if rows := self._quantized_rows():
            return self._with_rows_moved(rows, moves)
        return [self._with_tables_moved(size, seed) for size, seed in moves]

    def _is_tested_zeros(self, name: str) -> bool:
        """Whether an input is all zeros and is compared as it is, which both models can do exactly."""
        if self._sample[name].dtype.kind != "f" or self._sample[name].any():
            return False
        first_steps = readers(
            self._reference.interface.outline, name, lambda node: kind(node) in MOVES_VALUES
        )
        return any(kind(node) in COMPARES | ROUNDS_VALUES for node, _ in first_steps)

    def _quantized_rows(self) -> list[str]:
        """What is looked up in tables of integers, which can't move by a rounding error themselves."""
        outline = self._reference.interface.outline
        lookups = [node for node in outline.nodes if kind(node) in LOOKUPS | {"gatherblockquantized"}]
        rows = []
        for node in lookups:
            tables = outline.specs(source_of(outline, name, _EXPANDS_TABLE) for name in node.inputs)
            stored = [spec for spec in tables if spec.name in outline.weights and len(spec.shape or ()) > 1]
            if node.inside is None and any(str(spec.dtype) in _NARROW_TYPES for spec in stored):
                rows.append(node.outputs[0])
        return rows

    def _with_rows_moved(self, rows: list[str], moves: Sequence[Move]) -> list[Results]:
        """Runs the part of the model that comes after the lookups."""
        reference = self._reference.repaired
        [found] = reference.run([self._sample], rows)
        given = dict.fromkeys([*rows, *(spec.name for spec in reference.file.inputs)])
        rest = registry.editor(reference.file).select(reference.file, given, None)
        still_read = {spec.name for spec in rest.inputs} & self._sample.keys()
        others = {name: self._sample[name] for name in still_read}
        samples = [{**others, **jittered(found, size, seed)} for size, seed in moves]
        return replace(reference, file=rest, interface=rest).run(samples, self._tensors)

    def _with_tables_moved(self, size: float, seed: int) -> Results:
        """Token ids can't move a little, but the rows that they look up can."""
        reference = self._reference.repaired
        file = moved = reference.file
        random = np.random.default_rng(seed)
        lookups = [node for node in file.outline.nodes if kind(node) in LOOKUPS]
        read: set[str] = set()
        for node in lookups:
            read.update(source_of(file.outline, name) for name in node.inputs)
        for table in sorted(read & file.outline.weights):
            rows = file.weight(table)
            if rows.dtype.kind == "f" and rows.ndim > 1:
                factors = 1 + size * random.uniform(-1, 1, rows.shape[1:])
                moved = registry.apply(SetWeight(table, rows * factors.astype(rows.dtype)), moved)
        return replace(reference, file=moved, interface=moved).run([self._sample], self._tensors)[0]
