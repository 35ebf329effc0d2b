"""What a comparison found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from nbconvert_kit.core.arguments import check_arguments
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.core.text import counted
from nbconvert_kit.verify.observations import Measurement, Observations
from nbconvert_kit.verify.verdict import Decision, Verdict, decide, percent, share

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from nbconvert_kit.api.scoring import Changes, Scores
    from nbconvert_kit.verify.alignment import Alignment
    from nbconvert_kit.verify.pairing import Pairing

Basis = Literal["provenance", "name", "values", "structure"]


@dataclass(frozen=True)
class Figures:
    """What is reported of an output, and has no part in the verdict."""

    candidate_name: str
    shape: tuple[int, ...]
    max_difference: float
    cosine: float


@dataclass(frozen=True)
class Output:
    """One output of both models, over all samples."""

    name: str
    candidate_name: str
    shape: tuple[int, ...]
    error: float
    """The largest difference over the reference's largest magnitude; in float32, within the worst sample."""
    rms_error: float
    """The root mean square of the difference over that of the reference."""
    max_difference: float
    cosine: float
    top1: float | None
    """The share of classes, tokens or mask pixels that are the same; None if the output gives none, and at a
    lower precision on generated samples."""
    problem: str = ""
    """How it differs; empty if it doesn't."""
    broken: bool = False
    """True for NaN, another shape or a collapse, which no precision excuses."""
    verdict: Verdict = "agrees"

    @property
    def top1_text(self) -> str:
        return "" if self.top1 is None else share(self.top1)


@dataclass(frozen=True)
class Layer:
    """A layer of the reference and its match in the candidate, on the sample that differs most."""

    name: str
    op: str
    tensor: str
    candidate_name: str
    candidate_op: str
    candidate_tensor: str
    shape: tuple[int, ...]
    error: float
    rms_error: float
    incoming_error: float
    """The largest `rms_error` among the matched layers that feed it."""
    matched_by: Basis


@dataclass(frozen=True)
class Details:
    """A layer as its own model describes it."""

    name: str
    op: str
    attributes: Mapping[str, Any]
    weights: Mapping[str, Array]


@dataclass(frozen=True, repr=False)
class Divergence(Shown):
    """The first layer that makes an error of its own."""

    name: str
    op: str
    cause: str
    """The likely cause, as a phrase; empty if the error shows no known pattern."""
    layer: Layer
    """Where it was measured: at this layer or, if the candidate fused it with later ones, after those."""
    reference: Details
    candidate: Details

    def __repr__(self) -> str:
        cause = f" Likely cause: {self.cause}." if self.cause else ""
        return f"First layer that differs: {self.name} ({self.op}), by {percent(self.layer.error)}.{cause}"


@dataclass(frozen=True)
class Evidence:
    """The sample that differs most, and what it takes to run both models on it again."""

    pairing: Pairing
    sample: Feeds
    outputs: Mapping[str, tuple[Array, Array]]
    ranks: Mapping[str, Array]
    """For each list of scores: how often the reference's best was the candidate's first, second, ..."""
    alignments: Mapping[str, Alignment | None] = field(default_factory=dict)
    gains: Mapping[str, Array] = field(default_factory=dict)
    """By which a lower precision has scaled the channels of the candidate's inner tensors."""


def _copies(values: tuple[Array, Array]) -> tuple[Array, Array]:
    """The reference's results are kept for later checks, so a user must not be able to change them."""
    expected, actual = values
    return expected.copy(), actual.copy()


def _reported_error(measured: Measurement) -> float:
    """Float32 is judged sample by sample, so its error is that of the worst sample."""
    return max(measured.error, measured.sample_error, measured.deviation.error if measured.deviation else 0)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Shown):
    """The result of `nk.compare`, and of the check inside `convert`."""

    observations: Observations
    figures: tuple[Figures, ...] = ()
    precision: str = "float32"
    """The coarsest precision behind any output."""
    simulated: bool = False
    notes: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()
    layer_count: int = 0
    """The reference's layers that could have been matched; 0 if layers were not compared."""
    first_divergence: Divergence | None = None
    reference: Any = None
    candidate: Any = None
    evidence: Evidence | None = None
    further: Mapping[str, Comparison] = field(default_factory=dict)
    """The checks of other signatures, of several steps or on a device, which count in the verdict."""
    scores: Scores | None = None
    """From `nk.compare(truth=)`: each model's own score. It has no part in the verdict."""
    changed: Changes | None = None
    """From `nk.compare` on your samples: those whose answer changed."""

    @classmethod
    def not_made(cls, reason: str) -> Comparison:
        return cls(Observations(obstacle=reason))

    def including(self, label: str, other: Comparison) -> Comparison:
        """This comparison with a further check, named by a phrase such as "signature 'decode'"."""
        further = {**self.further, label: other}
        observed = tuple((name, check.observations) for name, check in further.items())
        return replace(self, observations=replace(self.observations, further=observed), further=further)

    @cached_property
    def _decision(self) -> Decision:
        return decide(self.observations)

    @property
    def verdict(self) -> Verdict:
        return self._decision.verdict

    @property
    def reason(self) -> str:
        """Why the verdict is what it is: the number that decided, and its limit."""
        return self._decision.reason

    @property
    def samples(self) -> int:
        return self.observations.samples

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        found = []
        for measured, figures in zip(self.observations.outputs, self.figures, strict=True):
            ruling = self._decision.outputs[measured.name]
            says_nothing = self.observations.are_samples_generated and measured.precision != "float32"
            output = Output(
                top1=None if says_nothing or not measured.answers else measured.answers.agreement,
                name=measured.name,
                error=_reported_error(measured),
                rms_error=measured.rms_error,
                problem=ruling.reason if ruling.verdict == "differs" else "",
                broken=bool(measured.defect),
                verdict=ruling.verdict,
                **vars(figures),
            )
            found.append(output)
        return tuple(found)

    @property
    def error(self) -> float | None:
        """The largest error of any output; infinite for NaN, None if nothing was measured."""
        errors = [output.error for output in self.outputs]
        errors += [check.error for check in self.further.values() if check.error is not None]
        return max(errors, default=None)

    @property
    def agreement(self) -> float | None:
        """The smallest `top1` of any output; None without real samples, or if no output gives an answer."""
        if self.observations.are_samples_generated:
            return None
        return min((output.top1 for output in self.outputs if output.top1 is not None), default=None)

    @property
    def worst_output(self) -> Output:
        return max(self.outputs, key=lambda output: (bool(output.problem), output.error))

    @property
    def broken(self) -> bool:
        """Whether the candidate doesn't run, gives NaN or other shapes, or has collapsed."""
        is_broken = any(output.broken for output in self.outputs)
        is_broken = is_broken or any(check.broken for check in self.further.values())
        return is_broken or bool(self.observations.candidate_failure)

    @property
    def headline(self) -> str:
        return f"{self.verdict}{' (simulated)' if self.simulated else ''}: {self.reason}"

    @property
    def layers_line(self) -> str:
        compared = f"{counted(len(self.layers), 'layer')} compared"
        others = self.layer_count - len(self.layers)
        if others <= 0:
            return f"{compared}."
        return f"{compared}; the other {others:,} had no match of their own, as when layers are fused."

    def __repr__(self) -> str:
        lines = [self.headline]
        if self.scores:
            lines.append(repr(self.scores))
        if self.changed:
            lines.append(repr(self.changed))
        if self.layer_count:
            lines.append(self.layers_line)
        if self.first_divergence:
            lines.append(repr(self.first_divergence))
        lines += [f"In {label}: {check.headline}" for label, check in self.further.items()]
        return "\n".join([*lines, *self.notes])

    @public_call()
    def values(self, of: str | None = None) -> tuple[Array, Array]:
        """Both models' values for an output or a matched layer, on the sample that differs most.

        They come in the reference's layout. Left out, `of` is the output that differs most.
        """
        from nbconvert_kit.explain.tracing import fetch

        check_arguments(Comparison.values, of=of)
        if self.evidence is None:
            raise ModelError(f"Nothing was measured, because {self.reason}")
        pairing, sample = self.evidence.pairing, self.evidence.sample
        of = self.worst_output.name if of is None else of
        if of in self.evidence.outputs:
            return _copies(self.evidence.outputs[of])
        layer = self.layer(of)
        if layer.tensor in self.evidence.outputs:
            return _copies(self.evidence.outputs[layer.tensor])
        expected = fetch(pairing.reference, sample, [layer.tensor])[layer.tensor]
        name, gains = layer.candidate_tensor, self.evidence.gains
        actual = fetch(pairing.candidate, pairing.feeds(sample), [name], gains)[name]
        alignment = self.evidence.alignments[layer.tensor]
        return expected, alignment.apply(actual, expected.shape) if alignment else actual

    def layer(self, name: str) -> Layer:
        """A matched layer, by its name or its tensor's in the reference."""
        check_arguments(Comparison.layer, name=name)
        for layer in self.layers:
            if name in (layer.name, layer.tensor):
                return layer
        if self.first_divergence and name == self.first_divergence.name:
            return self.first_divergence.layer
        advice = "`to_pandas()` lists them" if self.layers else "compare with `layers=True` to match layers"
        raise ModelError(f"No output or matched layer is named {name!r}; {advice}.")

    @public_call()
    def plot(self, kind: str = "overview", of: str | None = None) -> Figure:
        """One of "overview", "layers", "scatter", "histogram", "maps" and "top_k", of an output or layer."""
        from nbconvert_kit.display.plots.comparison import plot

        return plot(self, kind, of)

    def view(self, side: Literal["reference", "candidate"] = "reference", **options: Any) -> Any:
        """Netron, with each matched layer coloured by its error and the first that differs selected."""
        if not isinstance(side, str) or side not in ("reference", "candidate"):
            raise ModelError(f"There is no side {side!r}. Choose 'reference' or 'candidate'.")
        if getattr(self, side) is None:
            raise ModelError(f"Nothing was measured, because {self.reason}")
        is_reference = side == "reference"
        errors = {o.name if is_reference else o.candidate_name: o.error for o in self.outputs}
        errors |= {k.tensor if is_reference else k.candidate_tensor: k.error for k in self.layers}
        if self.first_divergence:
            options.setdefault("highlight", [getattr(self.first_divergence, side).name])
        return getattr(self, side).view(errors=errors, **options)

    def to_pandas(self, table: Literal["layers", "outputs"] | None = None) -> pandas.DataFrame:
        """A row for each matched layer or, if layers were not compared, for each output."""
        import pandas

        if not isinstance(table, str | None) or table not in (None, "layers", "outputs"):
            raise ModelError(f"There is no table {table!r}. Choose 'layers' or 'outputs'.")
        use_layers = table == "layers" if table else bool(self.layers)
        columns = [column.name for column in fields(Layer if use_layers else Output)]
        return pandas.DataFrame(map(vars, self.layers if use_layers else self.outputs), columns=columns)
