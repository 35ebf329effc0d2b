"""Works out a block's parameters from the settings in which its repeats differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbconvert_kit.codegen.expressions import Setting, literal
from nbconvert_kit.codegen.names import Namespace
from nbconvert_kit.codegen.residuals import ABSENT

_RATIOS = range(2, 9)

Values = Sequence[object]
"""Of one setting, in each repeat."""


class _Term(NamedTuple):
    parameter: Setting
    template: str


@dataclass
class Parameters:
    names: dict[Setting, str] = field(default_factory=dict)
    """Each parameter is known by the first setting that has its values."""
    terms: dict[Setting, _Term] = field(default_factory=dict)
    constants: dict[Setting, object] = field(default_factory=dict)

    def parameter_of(self, setting: Setting) -> str | None:
        return self.names[self.terms[setting].parameter] if setting in self.terms else None

    def text(self, setting: Setting, prefix: str = "") -> str:
        """Such as `3` or `4 * channels`. `prefix` goes before the name of a parameter."""
        if setting in self.terms:
            return self.terms[setting].template.format(f"{prefix}{self.parameter_of(setting)}")
        value = self.constants[setting]
        return literal(None if value is ABSENT else value)

    def is_default(self, setting: Setting) -> bool:
        return setting in self.constants and self.constants[setting] == setting.default


def parameters_for(columns: Mapping[Setting, Values], namespace: Namespace) -> Parameters:
    found = Parameters()
    # A setting of an option can follow one that every repeat has, but not the other way round.
    for setting in sorted(columns, key=lambda setting: ABSENT in columns[setting]):
        present = [value for value in columns[setting] if value is not ABSENT] or [ABSENT]
        if len(set(map(repr, present))) == 1:
            found.constants[setting] = present[0]
            continue
        term = _in_terms_of(list(found.names), setting, columns)
        if term is None:
            found.names[setting] = setting.name
        found.terms[setting] = term or _Term(setting, "{}")
    for parameter in found.names:
        equal = [setting for setting, term in found.terms.items() if term == (parameter, "{}")]
        found.names[parameter] = namespace.claim(_name_for(equal, list(columns)))
    return found


def _in_terms_of(
    parameters: Sequence[Setting], setting: Setting, columns: Mapping[Setting, Values]
) -> _Term | None:
    def pairs(parameter: Setting) -> list[tuple[object, object]]:
        both = zip(columns[setting], columns[parameter], strict=True)
        return [(value, given) for value, given in both if value is not ABSENT]

    for parameter in parameters:
        is_alike = parameter.name == setting.name or (parameter.is_width and setting.is_width)
        if is_alike and all(repr(value) == repr(given) for value, given in pairs(parameter)):
            return _Term(parameter, "{}")
    for parameter in parameters:
        numbers = [
            (value, given) for value, given in pairs(parameter) if type(value) is int and type(given) is int
        ]
        template = _relation(setting, parameter, numbers) if numbers == pairs(parameter) else None
        if template:
            return _Term(parameter, template)
    return None


def _relation(setting: Setting, parameter: Setting, pairs: Sequence[tuple[int, int]]) -> str | None:
    if (setting.name, parameter.name) == ("padding", "kernel_size"):
        return "{} // 2" if all(padding == kernel // 2 for padding, kernel in pairs) else None
    if not (setting.is_width and parameter.is_width):
        return None
    for ratio in _RATIOS:
        if all(value == given * ratio for value, given in pairs):
            return f"{ratio} * {{}}"
        if all(value * ratio == given for value, given in pairs):
            return f"{{}} // {ratio}"
    return None


def _name_for(equal: Sequence[Setting], settings: Sequence[Setting]) -> str:
    """A width that some layers take and others give is `channels` or, inside the block, `hidden_channels`."""
    first = equal[0].name
    side, _, unit = first.partition("_")
    if not {f"in_{unit}", f"out_{unit}"} <= {setting.name for setting in equal}:
        return first
    if side == "in":
        return unit
    results = [setting for setting in settings if setting.name == first]
    return first if results[-1] in equal else f"hidden_{unit}"
