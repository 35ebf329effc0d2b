"""Holds the trial models of a search to the rules by which the result will be judged."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.verify.answers import head_of
from nbconvert_kit.verify.measuring import LossMeter, Traits
from nbconvert_kit.verify.observations import Measurement, Observations
from nbconvert_kit.verify.verdict import rule_on_lower_precision


@dataclass(frozen=True)
class Budget:
    source: ModelFile
    """Its outputs are those of the results, in the same order."""
    precision: str
    max_error: float | None
    min_agreement: float | None
    are_samples_generated: bool

    def is_met(
        self, samples: Sequence[Feeds], expected: Sequence[Results], actual: Sequence[Results]
    ) -> bool:
        """`actual` has the shapes of `expected`, and is finite wherever that is."""
        measured = self._measurements(samples, expected, actual)
        if self.min_agreement is not None and not any(output.answers for output in measured):
            raise ModelError(
                "`min_agreement` counts the classes, tokens or mask pixels that stay the same, and no "
                "output of this model gives any. Use `max_error=`, such as 0.05."
            )
        seen = Observations(
            are_samples_generated=self.are_samples_generated,
            max_error=self.max_error,
            min_agreement=self.min_agreement,
        )
        if any(output.defect for output in measured):
            return False
        return all(rule_on_lower_precision(output, seen).verdict == "agrees" for output in measured)

    def _measurements(
        self, samples: Sequence[Feeds], expected: Sequence[Results], actual: Sequence[Results]
    ) -> list[Measurement]:
        measured = []
        for spec, name in zip(self.source.outputs, expected[0], strict=True):
            head = head_of(self.source, spec.name)
            meter = LossMeter(spec.name, Traits(coarsest(self.precision), head=head))
            for sample, reference, candidate in zip(samples, expected, actual, strict=True):
                meter.add_trial_result(reference[name], candidate[name], sample)
            measured.append(meter.measurement())
        return measured
