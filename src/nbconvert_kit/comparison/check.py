"""Holds a reference and its samples, and compares candidates with it."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from nbconvert_kit.comparison.background import Background
from nbconvert_kit.comparison.fitting import SampleError, matches
from nbconvert_kit.comparison.judging import Judge
from nbconvert_kit.comparison.pairing import Pairing
from nbconvert_kit.comparison.recording import Recording, batches, record, record_generated
from nbconvert_kit.comparison.result import Comparison
from nbconvert_kit.comparison.runner import Runner
from nbconvert_kit.core import progress
from nbconvert_kit.core.artifact import Artifact
from nbconvert_kit.core.errors import CancelledError, ModelError
from nbconvert_kit.core.specs import Feeds, TensorSpec
from nbconvert_kit.worker import wait

KEPT_BYTES = 32 << 20

# A reference run on generated samples serves every later conversion of the same model.
_KEPT: weakref.WeakKeyDictionary[Artifact, tuple[object, Recording]] = weakref.WeakKeyDictionary()


class Check(Background):
    """Runs the reference in the background, so that a conversion can work meanwhile.

    `runners` compute the same, oldest first; the oldest that runs is the reference.
    """

    def __init__(self, runners: Sequence[Runner]) -> None:
        super().__init__()
        self._runners = runners
        self._first: Future[Recording] = Future()
        self._later: Iterator[list[Feeds]] | None = None

    def start_generated(self, specs: Sequence[TensorSpec], count: int = 2) -> None:
        owner, key = self._runners[0].artifact, (tuple(specs), count, self._signature())

        def recall_or_record() -> Recording:
            if (kept := _KEPT.get(owner)) and kept[0] == key:
                return kept[1]
            recording = record_generated(self._runners, specs, {}, count=count)
            arrays = (value for part in recording.samples + recording.outputs for value in part.values())
            if sum(getattr(value, "nbytes", 0) for value in arrays) <= KEPT_BYTES:
                _KEPT[owner] = key, recording
            return recording

        self._first = self.submit(recall_or_record)

    def start_on(self, samples: Iterable[Feeds]) -> None:
        self._later = batches(samples)
        self._first = self.submit(partial(record, self._runners, next(self._later)))

    def _signature(self) -> object:
        bound = {name: value.tolist() for name, value in self._runners[0].bound.items()}
        return len(self._runners), self._runners[0].outputs, bound

    @property
    def first(self) -> Recording:
        """The first samples that the reference ran on. Waits for them, and raises if it ran on none."""
        return wait(self._first)  # type: ignore[no-any-return]

    def against(self, pairing: Pairing, precision: str = "float32", *, brief: bool = False) -> Comparison:
        """With `brief`, the candidate runs on only one of the generated samples."""
        try:
            first = self._suiting(pairing)
            pairing = replace(pairing, reference=self._runners[first.runner])
            if self._later is None:
                return Judge(pairing, precision).judge([first.best()], 1 if brief else None)
            return Judge(pairing, precision).judge(self._recordings(first, pairing))
        except (SampleError, CancelledError):
            raise
        except ModelError as error:
            what = "generated samples (pass `samples=`)" if self._later is None else "these samples"
            return Comparison("unchecked", f"the reference doesn't run on {what}. {error}")

    def _suiting(self, pairing: Pairing) -> Recording:
        """The first recording, made again if the candidate turns out to take less than the reference."""
        specs = [link.narrowed for link in pairing.inputs]
        if self._later is not None:
            samples = self.first.samples
            return (
                record(self._runners, [*map(pairing.representable, samples)])
                if pairing.ranges
                else self.first
            )
        if not pairing.ranges and all(_fits(specs, sample) for sample in self.first.samples):
            return self.first
        return record_generated(self._runners, specs, pairing.ranges, pairing.representable)

    def _recordings(self, first: Recording, pairing: Pairing) -> Iterator[Recording]:
        yield first
        for batch in self._later or ():
            progress.checkpoint()
            yield record([pairing.reference], [*map(pairing.representable, batch)])


def _fits(specs: Sequence[TensorSpec], sample: Feeds) -> bool:
    return all(matches(spec.shape, sample[spec.name].shape) for spec in specs)
