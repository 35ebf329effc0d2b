"""The tensors that feed the last softmax, threshold or clip before an output, in both models.

Such a step can hide a fault, and can turn a rounding error into another decision. So what feeds it is
compared too, and the reference's last steps can be replayed on the candidate's values.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from nbconvert_kit.core import op_categories as categories
from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.metrics import errors
from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats import registry
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.alignment import alignments
from nbconvert_kit.verify.ancestry import Ancestry, ancestry_of, descendants, results_of
from nbconvert_kit.verify.pairing import Link, Pairing
from nbconvert_kit.verify.recording import Trial
from nbconvert_kit.verify.runner import Runner
from nbconvert_kit.workers.background import Background
from nbconvert_kit.workers.process import wait

MAX_TAIL_NODES = 400
MAX_FEEDERS = 12
TIE = 2e-6
"""Scores this close, relative to their size, are equal but for rounding."""
_FLOAT_TYPES = frozenset({"1", "10", "11", "16"})  # as ONNX numbers its types

Pair = tuple[Array, Array]


@dataclass(frozen=True)
class Tail:
    """The steps between the last layers with weights and an output."""

    feeders: tuple[str, ...] = ()
    """What its softmaxes, thresholds and clips read, where no decision has touched that yet."""
    cut: tuple[str, ...] = ()
    """The feeders that all its decisions follow from."""
    ranks: bool = False
    """Whether all its decisions compare computed values with each other, so that there can be ties."""
    has_threshold: bool = False
    """Whether it has a step that samples may never get past."""


def tail_of(ancestry: Ancestry, output: str) -> Tail:
    outline = ancestry.outline
    nodes = list(_tail_nodes(ancestry, output))
    members = set(map(id, nodes))

    def is_member(node: Node) -> bool:
        return id(node) in members

    def read_by(steps: Sequence[Node]) -> list[str]:
        names = dict.fromkeys(chain.from_iterable(step.inputs for step in steps))
        return [name for name in names if _is_computed_float(ancestry, name) and name not in decided]

    last = outline.producers.get(categories.source_of(outline, output))
    decisions = [node for node in nodes if _decides(ancestry, node)]
    decided = descendants(outline, results_of(decisions), is_member)
    # A ReLU counts only as the very last step: further back, every residual block has one.
    others = [
        node
        for node in nodes
        if kind(node) in categories.SATURATES or (node is last and kind(node) == "relu")
    ]

    deciding = read_by(decisions)
    first_readers = chain.from_iterable(outline.consumers[feeder] for feeder in deciding)
    derived = descendants(outline, results_of(first_readers), is_member)
    thresholds = [node for node in decisions if not _ranks(ancestry, node)]
    return Tail(
        feeders=tuple(dict.fromkeys(deciding + read_by(others)))[:MAX_FEEDERS],
        cut=tuple(name for name in deciding if name not in derived),
        ranks=any(_ranks(ancestry, node) for node in decisions) and not _tests_exactly(thresholds, deciding),
        has_threshold=any(kind(node) not in categories.ALWAYS_PASSES for node in decisions + others),
    )


def _tail_nodes(ancestry: Ancestry, output: str) -> Iterator[Node]:
    """Back from the output, nearest first."""
    pending, seen = deque([output]), set[int]()
    while pending and len(seen) < MAX_TAIL_NODES:
        name = pending.popleft()
        node = ancestry.outline.producers.get(name)
        if node is None or id(node) in seen or name not in ancestry.input_dependent or _is_layer(node):
            continue
        seen.add(id(node))
        yield node
        if not categories.is_any(node, categories.SQUASHES):
            pending.extend(node.inputs)


def _is_layer(node: Node) -> bool:
    has_weights = family(node) in ("product", "norm") or "conv" in kind(node)
    return has_weights or kind(node) in categories.CALLS_BODY or kind(node) in categories.RECURRENT


def _is_computed_float(ancestry: Ancestry, name: str) -> bool:
    spec = ancestry.outline.tensors.get(name)
    may_be_float = spec is None or spec.dtype is None or spec.dtype.kind == "f"
    node = ancestry.outline.producers.get(name)
    is_computed = node is not None and bool(node.inputs) and name in ancestry.input_dependent
    return may_be_float and is_computed


def _decides(ancestry: Ancestry, node: Node) -> bool:
    if kind(node) != "cast":
        return kind(node) in categories.DECIDES
    [result] = ancestry.outline.specs(node.outputs[:1])
    if result.dtype is not None:
        return result.dtype.kind != "f"
    return str(node.attributes.get("to", 1)) not in _FLOAT_TYPES


def _ranks(ancestry: Ancestry, node: Node) -> bool:
    if kind(node) in categories.COMPARES:
        return all(name in ancestry.input_dependent for name in node.inputs)
    return kind(node) in categories.RANKS


def _tests_exactly(nodes: Sequence[Node], tensors: Sequence[str]) -> bool:
    """Whether one of the nodes tests a feeder for an exact value, which no tie excuses."""
    tests = [node for node in nodes if kind(node) in categories.EXACT_TESTS]
    return any(not set(tensors).isdisjoint(node.inputs) for node in tests)


class Feeders:
    """Runs both models up to the feeders of their outputs."""

    def __init__(self, pairing: Pairing, ancestry: Ancestry) -> None:
        self._pairing = pairing
        self.reference = pairing.reference.repaired
        self.tails = {link.reference.name: tail_of(ancestry, link.reference.name) for link in pairing.outputs}
        self._counterparts: dict[str, str] = {}
        """The candidate's name for each feeder that it has too."""
        self.guessed: set[str] = set()
        for link in pairing.outputs:
            if self.tails[link.reference.name].feeders:
                self._find_counterparts(link)

    def _find_counterparts(self, link: Link) -> None:
        feeders = self.tails[link.reference.name].feeders
        candidate = self._pairing.candidate.file
        origins = self._pairing.origins
        if origins or self._pairing.is_conversion:
            made = candidate.outline.producers
            self._counterparts |= {name: name for name in feeders if name in made and name not in origins}
            for name, origin in origins.items():
                if origin.tensor in feeders and name in made:
                    self._counterparts[origin.tensor] = name
            return
        others = tail_of(ancestry_of(candidate), link.candidate.name).feeders
        self._counterparts |= {name: name for name in feeders if name in others}
        if len(feeders) == len(others) == 1 and feeders != others:
            self._counterparts[feeders[0]] = others[0]
            self.guessed.add(feeders[0])

    def values(self, samples: Sequence[Feeds], names: Sequence[str]) -> list[dict[str, Pair]]:
        """For each sample, both models' values of those feeders that both will give, in the same layout."""
        names = [name for name in names if name in self._counterparts]
        if not names:
            return []
        with attempt(), Background() as background:
            running = background.submit(partial(self.reference.run_once, samples, names))
            feeds = [self._pairing.feeds(sample) for sample in samples]
            candidate_names = list(dict.fromkeys(self._counterparts[name] for name in names))
            actual = self._pairing.candidate.run_once(feeds, candidate_names)
            return [self._paired(*results) for results in zip(wait(running), actual, strict=True)]
        return []

    def _paired(self, reference: Results, candidate: Results) -> dict[str, Pair]:
        pairs = {}
        for name, expected in reference.items():
            actual = candidate.get(self._counterparts.get(name, ""))
            if actual is None or expected.dtype.kind != "f" or not 0 < expected.size == actual.size:
                continue
            layouts = [way.apply(actual, expected.shape) for way in alignments(expected.shape, actual.shape)]
            origin = self._pairing.origins.get(self._counterparts[name])
            if origin and origin.permutation and len(origin.permutation) == actual.ndim == expected.ndim:
                layouts.append(actual.transpose(np.argsort(origin.permutation)))
            pairs[name] = expected, _nearest(expected, layouts)
        return pairs

    def replays(self, sample: Feeds, output: str) -> list[Array]:
        """What the reference makes of this output from feeders that differ from its own by rounding alone."""
        tail = self.tails.get(output, Tail())
        if not tail.cut:
            return []
        with attempt():
            return _replayed(self.reference, sample, output, tail, self._candidates_own(sample, tail.cut))
        return []

    def candidate_replays(self, trial: Trial, output: str) -> list[Array]:
        """The same for the candidate, where the reference hides those steps, as a PyTorch module does."""
        pairing = self._pairing
        [link] = [link for link in pairing.outputs if link.reference.name == output]
        name = link.candidate.name
        tail = tail_of(ancestry_of(pairing.candidate.file), name)
        if self.tails[output].cut or not tail.ranks:
            return []
        with attempt():
            replays = _replayed(pairing.candidate, pairing.feeds(trial.sample), name, tail, {})
            return [pairing.values(link, trial.results, {name: replay})[1] for replay in replays]
        return []

    def _candidates_own(self, sample: Feeds, names: Sequence[str]) -> Results:
        """The candidate's values of these feeders, where they are within the tolerance."""
        close = {}
        for pairs in self.values([sample], names):
            for name, (expected, actual) in pairs.items():
                unmasked, counterpart = tolerances.without_masks(expected, actual)
                allowed = tolerances.slice_allowance(np.abs(unmasked)) + tolerances.SQUASH_ERROR
                if (np.abs(counterpart - unmasked) <= allowed).all():
                    close[name] = np.ascontiguousarray(actual, expected.dtype).reshape(expected.shape)
        return close


def _replayed(runner: Runner, sample: Feeds, output: str, tail: Tail, others: Results) -> list[Array]:
    """An output as its last steps give it with `others` for its feeders, and with ties broken otherwise."""
    [found] = runner.run_once([sample], tail.cut)
    own = {name: value for name, value in found.items() if value.dtype.kind == "f"}
    last_steps = _last_steps(runner.file, tuple(own), output)
    given = {**runner.bound, **sample, **own}
    needed = [spec.name for spec in last_steps.inputs]
    if not own or not given.keys() >= set(needed):
        return []
    calls = []
    for variant in [others, *(_with_ties_broken(own) if tail.ranks else [])]:
        calls.append({name: variant.get(name, given[name]) for name in needed})
    return [next(iter(results.values())) for results in last_steps.run_once(calls)]


@cached
def _last_steps(file: ModelFile, feeders: tuple[str, ...], output: str) -> Runner:
    """The part of a model that computes an output from its feeders."""
    cut = registry.editor(file).select(file, dict.fromkeys(feeders), [output])
    return Runner(cut, cut)


def _nearest(expected: Array, options: Sequence[Array]) -> Array:
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda option: errors(expected, option)[1])


def _with_ties_broken(feeders: Results) -> list[Results]:
    """The same scores, with near-ties made exact, and with exact ties broken in several orders."""
    variants: list[Results] = [{} for _ in range(8)]
    random = np.random.default_rng(0)
    for name, value in feeders.items():
        mantissa, exponent = np.frexp(value.astype(np.float64))
        rounded = [np.ldexp((np.round(mantissa / TIE + shift) - shift) * TIE, exponent) for shift in (0, 0.5)]
        ramp = np.linspace(-1, 1, value.size).reshape(value.shape)
        directions = [ramp, -ramp, *random.uniform(-1, 1, (4, *value.shape))]
        nudged = [value * (1 + 4 * TIE * direction) for direction in directions]
        for variant, changed in zip(variants, rounded + nudged, strict=True):
            variant[name] = np.asarray(changed, value.dtype)
    return variants
