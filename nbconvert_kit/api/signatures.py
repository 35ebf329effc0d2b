"""Models with several signatures: taking them apart, and putting their files and checks together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.core.code import literal
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats import registry

if TYPE_CHECKING:
    from nbconvert_kit.verify.result import Comparison


def combined_file(files: Mapping[str, ModelFile]) -> ModelFile:
    """`files` are of one format, and have one signature each. They stay apart if they must."""
    combiner = registry.FORMATS[next(iter(files.values())).format].combiner
    if combiner is None:
        return CombinedFile(files)
    failures: list[ModelError] = []
    with attempt(failures):
        return combiner.combine(files)
    return CombinedFile(files, obstacle=str(failures[0]))


def saving_notes(file: ModelFile) -> tuple[str, ...]:
    if not isinstance(file, CombinedFile) or len(file.parts) == 1:
        return ()
    format = registry.FORMATS[file.format]
    paths = file.paths(Path("model" + "".join(format.suffixes[:1])))
    places = listed([f"{name!r} to {path}" for name, path in paths.items()], len(paths))
    cause = file.obstacle or f"{format.title} files hold one signature."
    return (f"{cause} So `save` writes {places}, and `nk.combine` puts the loaded files together again.",)


def left_out(name: str, blockers: Sequence[Finding], target: str) -> Finding:
    """The warning for a signature, other than the default one, that can't be converted."""
    causes = " ".join(finding.message for finding in blockers if finding.severity == "error")
    message = (
        f"The signature {name!r} can't be converted, and is left out. {causes} "
        f"For the fixes, see model.signatures[{literal(name)}].diagnose({target!r})."
    )
    return Finding("signature-left-out", "warning", message)


def is_by_signature(model: Model, samples: object) -> bool:
    """Whether `samples` are `{signature: samples}`. An input may have a signature's name."""
    if not isinstance(samples, Mapping) or samples.keys().isdisjoint(model.file.signatures):
        return False
    return not samples.keys() <= {spec.name for spec in model.inputs}


def samples_by_signature(model: Model, samples: object) -> dict[str, object]:
    """`samples` are the default signature's, unless they are `{signature: samples}`."""
    names = list(model.file.signatures)
    if not isinstance(samples, Mapping) or not is_by_signature(model, samples):
        return {names[0]: samples}
    unknown = [name for name in samples if name not in names]
    if unknown:
        raise ModelError(
            f"`samples` names the signature {unknown[0]!r}, and the model has {listed(map(repr, names))}."
        )
    return dict(samples)


def merged(comparisons: Mapping[str, Comparison], missing: tuple[str, ...] = ()) -> Comparison:
    """One comparison of all signatures. `missing` are those of the reference that the candidate lacks."""
    (_, whole), *others = comparisons.items()
    for name, comparison in others:
        whole = whole.including(f"signature {name!r}", comparison)
    return replace(whole, observations=replace(whole.observations, other_signatures=missing))


def compare_signatures(
    reference: Model, candidate: Model, samples: object, compare: Callable[[Model, Model, object], Comparison]
) -> Comparison:
    """Signatures pair by name. A default one that has no namesake pairs with the other model's default."""
    given = samples_by_signature(reference, samples)
    spare = [name for name in candidate.signatures if name not in reference.signatures]
    comparisons = {}
    for position, (name, part) in enumerate(reference.signatures.items()):
        counterpart = candidate.signatures.get(name)
        if counterpart is None and position == 0 and spare:
            counterpart = _most_alike(part, [candidate.signatures[other] for other in spare])
        if counterpart is not None:
            comparisons[name] = compare(part, counterpart, given.get(name))
    missing = tuple(name for name in reference.signatures if name not in comparisons)
    return replace(merged(comparisons, missing), reference=reference, candidate=candidate)


def _most_alike(model: Model, options: list[Model]) -> Model:
    """The first with the same names of inputs and outputs, or else the first."""

    def names(of: Model) -> set[str]:
        return {spec.name for spec in (*of.inputs, *of.outputs)}

    return next((option for option in options if names(option) == names(model)), options[0])


def selected(model: Model, name: str) -> Model:
    code = f"model = model.signatures[{literal(name)}]"
    change = Change(f"Take the signature {name!r}", code, before=model, signature=name)
    return Model(model.file.with_signature(name), change)
