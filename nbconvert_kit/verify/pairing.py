"""Pairs the inputs and outputs of two models, across names, layouts and quantization."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.metrics import errors
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec, inverse
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats import registry
from nbconvert_kit.samples.fitting import matches
from nbconvert_kit.samples.sizes import Shapes
from nbconvert_kit.samples.stacks import with_values
from nbconvert_kit.verify.alignment import Alignment, alignments, channel_moves
from nbconvert_kit.verify.runner import Runner

Permutation = tuple[int, ...] | None


class UnpairedError(ModelError):
    """Two models have interfaces that can't be told to correspond."""


@dataclass(frozen=True)
class Link:
    """`candidate == reference.transpose(permutation)`."""

    reference: TensorSpec
    candidate: TensorSpec
    permutation: Permutation = None
    rivals: tuple[Link, ...] = ()
    """Other outputs that fit as well, where only values can tell which is meant."""
    alignment: Alignment | None = None
    """For an output that another converter gave another rank."""

    def forward(self, value: Array) -> Array:
        is_moved = self.permutation and value.ndim == len(self.permutation)
        return np.ascontiguousarray(value.transpose(self.permutation)) if is_moved else value

    def backward(self, value: Array) -> Array:
        is_moved = self.permutation and value.ndim == len(self.permutation)
        return value.transpose(inverse(self.permutation or ())) if is_moved else value

    def reference_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return _permuted(shape, self.permutation and inverse(self.permutation))

    @property
    def narrowed(self) -> TensorSpec:
        """The reference's spec, with the sizes that only the candidate fixes."""
        own, other = self.reference.shape, self.candidate.shape
        if other is not None and self.permutation:
            other = tuple(other[axis] for axis in inverse(self.permutation))
        if own is None:
            return replace(self.reference, shape=other)
        if other is None or len(own) != len(other):
            return self.reference
        sizes = []
        for size, counterpart in zip(own, other, strict=True):
            is_pinned = isinstance(counterpart, int) and not isinstance(size, int)
            sizes.append(counterpart if is_pinned else size)
        return replace(self.reference, shape=tuple(sizes))


def _permuted(shape: tuple[int, ...], permutation: Permutation) -> tuple[int, ...]:
    if permutation and len(permutation) == len(shape):
        return tuple(shape[axis] for axis in permutation)
    return shape


@dataclass(frozen=True)
class Pairing:
    reference: Runner
    candidate: Runner
    inputs: tuple[Link, ...]
    outputs: tuple[Link, ...]
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """The reference's tensor that each of the candidate's holds, as far as provenance says."""
    notes: tuple[str, ...] = ()
    is_conversion: bool = False

    def feeds(self, sample: Feeds) -> Feeds:
        """The candidate's version of a sample for the reference."""
        feeds = {link.candidate.name: self._fed(link, sample[link.reference.name]) for link in self.inputs}
        return with_values(sample, feeds)

    def _fed(self, link: Link, value: Array) -> Array:
        value, dtype = link.forward(value), link.candidate.dtype
        if scaling := self._pixel_scaling(link):
            scale, bias = scaling
            value = np.clip(np.rint((value - bias) / scale), 0, 255)
        in_reference, in_candidate = self._quantizations(link)
        if in_reference:
            value = in_reference.dequantize(value)
        if in_candidate and dtype is not None:
            return np.asarray(in_candidate.quantize(value, dtype))
        if link.candidate.shape in ((), (1,)) and value.size == 1:
            value = value.reshape((1,) * len(link.candidate.shape))
        return value if dtype is None else value.astype(dtype, copy=False)

    def representable(self, sample: Feeds) -> Feeds:
        """The nearest sample that a candidate which takes whole pixels can be given too."""
        nearest = dict(sample)
        for link in self.inputs:
            if scaling := self._pixel_scaling(link):
                scale, bias = scaling
                value = sample[link.reference.name]
                real = link.backward(self._fed(link, value) * scale + bias)
                nearest[link.reference.name] = np.ascontiguousarray(real, value.dtype)
        return with_values(sample, nearest)

    def accepts(self, shapes: Shapes) -> bool:
        """Whether the limits that both files state allow these shapes of the reference's inputs."""
        of_reference, of_candidate = {}, {}
        for link in self.inputs:
            shape = shapes[link.reference.name]
            of_reference[link.reference.name] = shape
            if shape:  # a candidate without scalars gets one as a vector
                of_candidate[link.candidate.name] = _permuted(shape, link.permutation)
        fits_reference = self.reference.interface.accepts_together(of_reference)
        return fits_reference and self.candidate.file.accepts_together(of_candidate)

    @property
    def allowed_shapes(self) -> dict[str, list[tuple[int, ...]]]:
        """Shapes that one of the files names for an input, in the reference's layout."""
        found = {}
        for link in self.inputs:
            own = self.reference.interface.allowed_shapes.get(link.reference.name, ())
            other = self.candidate.file.allowed_shapes.get(link.candidate.name, ())
            shapes = [*map(link.reference_shape, other), *own]
            if shapes and not link.narrowed.is_static:
                found[link.reference.name] = shapes
        return found

    def values(self, link: Link, reference: Results, candidate: Results) -> tuple[Array, Array]:
        """One output of both models, in the reference's layout and as the numbers that it stands for."""
        expected, actual = reference[link.reference.name], candidate[link.candidate.name]
        in_reference, in_candidate = self._quantizations(link)
        if in_reference:
            expected = in_reference.dequantize(expected)
        if in_candidate:
            actual = in_candidate.dequantize(actual)
        # Core ML has no scalars, and says so in its interface.
        is_wrapped_scalar = expected.size == 1 and link.candidate.shape in ((), (1,))
        if expected.size == actual.size and (link.alignment or is_wrapped_scalar):
            return expected, (link.alignment or Alignment()).apply(actual, expected.shape)
        return expected, link.backward(actual)

    def decoded(self, reference: Results) -> Results:
        """The reference's side of `values`, for all outputs."""
        decoded = dict(reference)
        for link in self.outputs:
            quantization = self._quantizations(link)[0]
            if quantization:
                decoded[link.reference.name] = quantization.dequantize(reference[link.reference.name])
        return decoded

    def settled(self, reference: Results, candidate: Results) -> Pairing:
        """Other converters rename, shuffle and squeeze outputs. Their values tell which is which."""

        def distance(link: Link) -> float:
            return errors(*self.values(link, reference, candidate))[1]

        def aligned(link: Link) -> Link:
            expected, actual = self.values(link, reference, candidate)
            is_foreign = self.reference.file.format != self.candidate.file.format
            if not is_foreign or expected.size != actual.size or expected.ndim == actual.ndim:
                return link
            options = [replace(link, alignment=way) for way in alignments(expected.shape, actual.shape)]
            return min(options, key=distance)

        if self.is_conversion:
            return self
        chosen: dict[str, Link] = {}
        options = [option for link in self.outputs if link.rivals for option in (link, *link.rivals)]
        for link in sorted(options, key=distance):
            if all(link.candidate != other.candidate for other in chosen.values()):
                chosen.setdefault(link.reference.name, link)
        links = [chosen.get(link.reference.name, link) for link in self.outputs]
        return replace(self, outputs=tuple(map(aligned, links)))

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The span of each float input of which the candidate takes only a part."""
        found = {}
        for link in self.inputs:
            quantization = self._quantizations(link)[1]
            if scaling := self._pixel_scaling(link):
                scale, bias = scaling
                ends = np.array([bias, bias + 255 * np.asarray(scale)])
            elif quantization and link.candidate.dtype is not None:
                limits = np.iinfo(link.candidate.dtype)
                ends = quantization.dequantize(np.array([limits.min, limits.max]))
            else:
                continue
            found[link.reference.name] = float(ends.min()), float(ends.max())
        return found

    def _pixel_scaling(self, link: Link) -> tuple[Array, Array] | None:
        if link.reference.name in self.reference.file.pixel_scaling:
            return None
        return self.candidate.file.pixel_scaling.get(link.candidate.name)

    def _quantizations(self, link: Link) -> tuple[Quantization | None, Quantization | None]:
        in_reference = self.reference.file.quantization.get(link.reference.name)
        in_candidate = self.candidate.file.quantization.get(link.candidate.name)
        kinds = {spec.dtype.kind if spec.dtype else "?" for spec in (link.reference, link.candidate)}
        holds_same_integers = kinds <= {"i", "u"}
        if holds_same_integers and not (in_reference and in_candidate):
            return None, None  # only one format can say what they mean
        return in_reference, in_candidate


def pair_converted(reference: Runner, candidate: Runner, origins: Mapping[str, Origin]) -> Pairing:
    """A conversion keeps the order, and records every new name and transposition."""

    def links(sources: Sequence[TensorSpec], results: Sequence[TensorSpec]) -> tuple[Link, ...]:
        mismatch = UnpairedError(f"the source has {listed(sources)}, and the result has {listed(results)}")
        if len(sources) != len(results):
            raise mismatch
        names = {source.name for source in sources}
        found = []
        for source, result in zip(sources, results, strict=True):
            is_renamed = result.name.removesuffix(":0") != source.name.removesuffix(":0")
            if is_renamed and (result.name in names or result.name not in origins):
                raise mismatch
            found.append(Link(source, result, origins.get(result.name, Origin(source.name)).permutation))
        return tuple(found)

    inputs = links(reference.inputs, candidate.inputs)
    outputs = links(reference.outputs, candidate.outputs)
    return Pairing(reference, candidate, inputs, outputs, origins, is_conversion=True)


def with_onnx_form(model: Runner) -> Pairing:
    """A model of any format, paired with its translation to ONNX."""
    hub = registry.to_onnx(model.file)
    names = {spec.name for spec in hub.file.inputs}
    bound = {name: value for name, value in model.bound.items() if name in names}
    return pair_converted(model, Runner(hub.file, hub.file, bound), hub.origins)


def pair(reference: Runner, candidate: Runner, origins: Mapping[str, Origin]) -> Pairing:
    """By provenance, then by name, then by shape and order."""
    inputs = _links(reference.inputs, candidate.inputs, origins, strict=True)
    if not len(inputs) == len(reference.inputs) == len(candidate.inputs):
        raise UnpairedError(
            f"their inputs don't correspond: the reference takes {listed(reference.inputs)}, "
            f"and the candidate takes {listed(candidate.inputs)}"
        )
    outputs = _links(reference.outputs, candidate.outputs, origins, strict=False)
    if not outputs:
        raise UnpairedError(
            f"their outputs don't correspond: the reference gives {listed(reference.outputs)}, "
            f"and the candidate gives {listed(candidate.outputs)}"
        )
    notes = [
        f"The candidate's {link.candidate.name!r} was taken for {link.reference.name!r} with its axes in the "
        f"order {list(link.permutation)}."
        for link in inputs + outputs
        if link.permutation and link.candidate.name not in origins
    ]
    return Pairing(reference, candidate, inputs, outputs, origins, tuple(notes))


def _links(
    references: Sequence[TensorSpec],
    candidates: Sequence[TensorSpec],
    origins: Mapping[str, Origin],
    *,
    strict: bool,
) -> tuple[Link, ...]:
    """`strict` demands shapes that fit; outputs of other shapes are paired, to be reported as different."""
    found: dict[str, Link] = {}
    named = {spec.name.removesuffix(":0"): spec for spec in references} | {s.name: s for s in references}
    for candidate in candidates:
        origin = origins.get(candidate.name, Origin(candidate.name))
        twin = named.get(origin.tensor) or named.get(origin.tensor.removesuffix(":0"))
        if twin is None:
            continue
        link = Link(twin, candidate, origin.permutation) if origin.permutation else _by_shape(twin, candidate)
        if link or not strict:
            found[twin.name] = link or Link(twin, candidate)

    taken = {link.candidate.name for link in found.values()}
    spare = [spec for spec in candidates if spec.name not in taken]
    for reference in references:
        if reference.name in found:
            continue
        options = list(filter(None, (_by_shape(reference, spec) for spec in spare)))
        options.sort(key=lambda link: (not _has_alike_names(link), link.permutation is not None))
        best = next((link for link in options if link.candidate.name not in taken), None)
        if best:
            found[reference.name] = replace(best, rivals=tuple(link for link in options if link != best))
            taken.add(best.candidate.name)

    if not strict and not found and len(references) == len(candidates):
        return tuple(map(Link, references, candidates))
    return tuple(found[spec.name] for spec in references if spec.name in found)


def _has_alike_names(link: Link) -> bool:
    """Converters decorate names, as in `serving_default_mask:0`."""
    return link.reference.name in link.candidate.name or link.candidate.name in link.reference.name


def _by_shape(reference: TensorSpec, candidate: TensorSpec) -> Link | None:
    if matches(reference.shape, candidate.shape) or {reference.shape, candidate.shape} == {(), (1,)}:
        return Link(reference, candidate)
    assert reference.shape is not None
    for permutation in channel_moves(len(reference.shape)):
        if matches(tuple(reference.shape[axis] for axis in permutation), candidate.shape):
            return Link(reference, candidate, permutation)
    return None
