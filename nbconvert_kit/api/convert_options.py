"""What `convert` was asked for."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Self, TypeVar, cast

from nbconvert_kit.api.recorded import Recorded
from nbconvert_kit.core import description
from nbconvert_kit.core.arguments import check_arguments
from nbconvert_kit.core.code import call
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.selection import shape_of
from nbconvert_kit.core.signatures import Signature
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.format import Format, Writer
from nbconvert_kit.samples.fitting import matches

ByName = TypeVar("ByName")
"""An option's value, which may be a mapping from the names of inputs or outputs."""


@dataclass(frozen=True)
class Options:
    to: str
    precision: str = "float32"
    samples: object = None
    layout: str | Mapping[str, str] | None = None
    check: bool = True
    inputs: Mapping[str, Sequence[Size]] | None = None
    max_error: float | None = None
    keep_float32: str | Iterable[str] = ()
    min_agreement: float | None = None
    io: str | None = None
    device: str | None = None
    reference: Recorded | None = None
    of_target: Mapping[str, object] = field(default_factory=dict)
    """The keywords of the target's own `write`."""

    @classmethod
    def parse(cls, to: str, given: Mapping[str, Any]) -> "Options":
        _check_names(to, given)
        common = {name: value for name, value in given.items() if name in _DEFAULTS}
        of_target = {name: value for name, value in given.items() if name not in _DEFAULTS}
        if not isinstance(common.get("reference"), Recorded | None):
            raise ModelError(
                "`reference` takes `nk.recorded(inputs, outputs)`. For a model, use `nk.compare`."
            )
        check_arguments(registry.writer(to).write, **of_target)
        check_arguments(cls, **{name: common[name] for name in common.keys() - {"inputs"}})
        options = Options(to, **common, of_target=of_target)
        options._check_values()

        if options.device is not None and registry.device(to, options.device).is_integer_only:
            return _in_int8(replace(options, io=options.io or "int8"), f"device={options.device!r}", given)
        if options.io:
            return _in_int8(options, f"io={options.io!r}", given)
        if given.get("precision") == "float32":  # asked for, so a budget has nothing to lower
            return replace(options, max_error=None, min_agreement=None)
        return options

    def _check_values(self) -> None:
        if self.io not in (None, "int8", "uint8"):
            raise ModelError(f"`io` is 'int8' or 'uint8', not {self.io!r}. Leave it out for float32.")
        if self.min_agreement is not None and not 0 < self.min_agreement <= 1:
            raise ModelError(
                f"`min_agreement` is a share above 0 and up to 1, not {self.min_agreement!r}. "
                "0.99 asks for the same answer on 99 of 100 samples."
            )
        if self.min_agreement is not None and self.samples is None:
            raise ModelError("`min_agreement` counts answers on real inputs, so it needs `samples=`.")
        if self.reference and not self.check:
            raise ModelError("`reference` is for the check, which `check=False` turns off. Leave one out.")

    @property
    def title(self) -> str:
        return registry.TITLES[self.to]

    @property
    def format(self) -> Format[ModelFile]:
        return registry.FORMATS[self.to]

    @property
    def writer(self) -> Writer:
        return registry.writer(self.to)

    @property
    def shrinks(self) -> bool:
        return self.precision != "float32" or self.has_budget

    @property
    def has_budget(self) -> bool:
        return self.max_error is not None or self.min_agreement is not None

    @property
    def calibrates(self) -> bool:
        """Whether the samples decide what is written."""
        return self.has_budget or self.precision in ("int8", "int4-weights")

    @property
    def lower_precision(self) -> str:
        """A budget with no precision starts from int8 weights, which need no calibration."""
        return "int8-weights" if self.precision == "float32" else self.precision

    @property
    def code(self) -> str:
        """The line that repeats the conversion."""
        given = {}
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if not (isinstance(value, type(default)) and value == default):
                given[name] = value
        return f"model = {call('model.convert', self.to, **given, **self.of_target)}"

    def for_signature(self, own: Signature, everything: Collection[Signature]) -> Self:
        """Without what it says of inputs and outputs that only other signatures have."""
        inputs = _names(spec for other in everything for spec in other.inputs) - _names(own.inputs)
        ends = _names(spec for other in everything for spec in (*other.inputs, *other.outputs))
        ends -= _names((*own.inputs, *own.outputs))
        return replace(
            self,
            inputs=_without(self.inputs, inputs),
            layout=_without(self.layout, ends),
            of_target={option: _without(value, ends) for option, value in self.of_target.items()},
        )

    def pinned(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """The inputs, with the sizes that `inputs` and the target's own options fix."""
        specs = _pinned(specs, {} if self.inputs is None else self.inputs)
        return _pinned(specs, self.format.pins(specs, {**self.of_target, "device": self.device}))


_DEFAULTS = {option.name: option.default for option in fields(Options) if option.default is not MISSING}
"""The options that all targets have."""


def _check_names(to: str, given: Iterable[str]) -> None:
    parameters = inspect.signature(registry.writer(to).write).parameters.values()
    known = [*_DEFAULTS]
    known += [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if registry.FORMATS[to].describer:
        known += [name for name in description.OPTIONS if name not in known]
    unknown = [name for name in given if name not in known]
    if unknown:
        raise ModelError(
            f"Converting to {registry.TITLES[to]} has no option {listed(map(repr, unknown))}. "
            f"It takes {listed(known, len(known))}."
        )


def _names(specs: Iterable[TensorSpec]) -> set[str]:
    return {name for spec in specs for name in (spec.name, spec.name.removesuffix(":0"))}


def _without(value: ByName, names: Collection[str]) -> ByName:
    if not isinstance(value, Mapping):
        return value
    return cast(ByName, {name: setting for name, setting in value.items() if name not in names})


def _in_int8(options: Options, cause: str, given: Mapping[str, object]) -> Options:
    if given.get("precision", "int8") != "int8":
        raise ModelError(f"{cause} means int8, not precision={options.precision!r}. Leave `precision` out.")
    return replace(options, precision="int8")


def _pinned(specs: Sequence[TensorSpec], shapes: object) -> tuple[TensorSpec, ...]:
    if not isinstance(shapes, Mapping):
        raise ModelError(f"`inputs` gives shapes by input name. The model takes {listed(specs)}.")
    named = {spec.name: spec for spec in specs}
    for name, given in shapes.items():
        spec = named.get(name) or named.get(str(name).removesuffix(":0"))
        if spec is None:
            raise ModelError(f"The model has no input named {name!r}. It takes {listed(specs)}.")
        shape = shape_of(given, name)
        if shape is None:
            continue
        if not matches(spec.shape, shape):
            raise ModelError(
                f"{list(shape)} is no shape for the input {spec}. Only free sizes can be pinned."
            )
        pairs = list(zip(spec.shape or shape, shape, strict=True))
        if any(isinstance(old, int) and not isinstance(new, int) for old, new in pairs):
            fix = call("nk.fixes.set_shape", spec.name, list(shape))
            raise ModelError(
                f"`inputs` pins free sizes, and can't free those of {spec}. Repeat the fixed sizes, "
                f"or free them first: model.convert('onnx').patch({fix})"
            )
        sizes = (new if isinstance(new, int) else old for old, new in pairs)
        named[spec.name] = replace(spec, shape=tuple(sizes))
    return tuple(named.values())
