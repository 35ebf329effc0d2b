"""The Model: what users hold. Each method hands its work to the module that does it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbconvert_kit.core.arguments import check_arguments
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import ModelError, attempt, reading
from nbconvert_kit.core.findings import Findings, Fix
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.names import spelling
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.core.text import printable, table
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats import registry

if TYPE_CHECKING:
    from nbconvert_kit.api.profile import Profile
    from nbconvert_kit.api.recorded import Recorded
    from nbconvert_kit.inspect.search import Matches
    from nbconvert_kit.inspect.summary import Summary
    from nbconvert_kit.verify.result import Comparison


@dataclass(frozen=True)
class Change:
    """How a Model came from the one before it: by a `fix`, or by a conversion that left `origins`."""

    title: str
    code: str
    notes: tuple[str, ...] = ()
    before: Model | None = None
    fix: Fix | None = None
    origins: Mapping[str, Origin] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    """What a loaded model was read from."""
    samples: tuple[Feeds, ...] = ()
    """The examples that it was loaded with. Later checks run them beside the generated samples."""
    labels: tuple[str, ...] = ()
    preprocessor: Callable[..., Feeds] | None = None
    source: ModelFile | None = None
    """The live object that a loaded model was exported from."""
    parts: Mapping[str, Model] = field(default_factory=dict)
    """For a step that made several signatures: each of them, with its own history and check."""
    signature: str | None = None
    """The one signature that this step took from the model before."""


@dataclass(frozen=True, repr=False)
class Step(Shown):
    """What was done, the Model after it, and the Python line that repeats it."""

    title: str
    model: Model
    code: str
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n   ".join([printable(self.title), *self.notes, self.code])


class History(tuple[Step, ...], Shown):
    """The steps that led to a Model, oldest first."""

    @property
    def code(self) -> str:
        """A cell that makes the Model again."""
        from nbconvert_kit.core.definitions import definitions
        from nbconvert_kit.core.edits import Apply

        fixes = [step.model.change.fix for step in self]
        defined = definitions(fix.function for fix in fixes if isinstance(fix, Apply))
        return "\n".join(["import nbconvert_kit as nk", *defined, "", *(step.code for step in self)])

    def __repr__(self) -> str:
        return "\n".join(f"{number}. {step!r}" for number, step in enumerate(self, start=1))


@dataclass(frozen=True, eq=False, repr=False)
class Model(Shown):
    """An immutable model in one format. Make one with `nk.load`."""

    file: ModelFile
    change: Change
    comparison: Comparison | None = None
    """The check of the last step, if that converted the model or changed its results."""

    @property
    def format(self) -> str:
        return self.file.format

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.file.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.file.outputs

    @property
    def signatures(self) -> Mapping[str, Model]:
        """Each way to call the model, as a Model of its own. The first is the default one."""
        if self.change.parts:
            return dict(self.change.parts)
        if has_parts(self):
            return dict(self._selected)
        return dict.fromkeys(self.file.signatures, self)

    @cached_property
    def _selected(self) -> Mapping[str, Model]:
        """Kept, because a comparison knows a model's ancestors by their identity."""
        from nbconvert_kit.api.signatures import selected

        return {name: selected(self, name) for name in self.file.signatures}

    @property
    @public_call()
    def initial_state(self) -> dict[str, Array]:
        """What to feed the state inputs in the first call. Later calls get each `name` from `name_next`."""
        from nbconvert_kit.api.lineage import initial_state

        return initial_state(self)

    @property
    @public_call()
    def native(self) -> Any:
        """A new copy of the framework's own object."""
        return self.file.native()

    @cached_property
    def source_code(self) -> str | None:
        """What `save("net.py")` writes, for the result of a conversion to PyTorch or Keras."""
        if self.format not in ("torch", "keras"):
            return None
        from nbconvert_kit.api.source_code import code_of

        with attempt():
            return code_of(self)
        return None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes: those that its file states, or else those of the model before it."""
        for step in reversed(self.history):
            if labels := step.model.file.app_description.labels:
                return tuple(map(str, labels))
        return self.history[0].model.change.labels

    def preprocess(self, *data: object, **named: object) -> Feeds:
        """Texts, images or audio as feeds, by the tokenizer or processor that the model was loaded with."""
        preprocessor = self.history[0].model.change.preprocessor
        if preprocessor is None:
            raise ModelError(
                "This model came with no preprocessing. Prepare the arrays yourself, as in training."
            )
        from nbconvert_kit.api.lineage import as_feeds_of
        from nbconvert_kit.core.generation import is_generating

        feeds = preprocessor(*data, **named)
        return feeds if is_generating(self.file) else as_feeds_of(self, feeds)

    @property
    def history(self) -> History:
        steps = []
        model: Model | None = self
        while model:
            steps.append(Step(model.change.title, model, model.change.code, model.change.notes))
            model = model.change.before
        return History(reversed(steps))

    @public_call()
    def summary(self) -> Summary:
        """Operator counts, parameters, size, and each layer's shapes and multiply-adds."""
        from nbconvert_kit.inspect.summary import Summary

        with reading("this model"):
            return Summary(self.file)

    @public_call()
    def find(self, op: str | Iterable[str] | None = None, name: str | None = None) -> Matches:
        """The nodes of this operator whose name holds `name`, with what feeds them and what they feed."""
        from nbconvert_kit.inspect.search import find

        with reading("this model"):
            outline = self.file.detailed_outline
        return find(outline, op, name)

    @public_call()
    def diagnose(self, target: str | None = None, *, device: str | None = None) -> Findings:
        """What is wrong with the model and, given a target, what blocks the way to it.

        With a `device`, also the layers that would fall from it to the CPU.
        """
        from nbconvert_kit.api.diagnose import diagnose

        return diagnose(self, target, device)

    @public_call()
    def patch(self, *fixes: Fix, check: bool = True) -> Model:
        """A new Model with these fixes applied or, with none given, every recommended one.

        Where they may change results, its `comparison` shows by how much, unless `check` is False.
        """
        from nbconvert_kit.api.patch import patch
        from nbconvert_kit.display.progress import shown

        check_arguments(Model.patch, check=check)
        with shown("Patching"):
            return patch(self, fixes, check=check)

    @public_call()
    def convert(
        self,
        to: str,
        *,
        precision: str | None = None,
        samples: object = None,
        layout: str | Mapping[str, str] | None = None,
        check: bool = True,
        max_error: float | None = None,
        reference: Recorded | None = None,
        **options: object,
    ) -> Model:
        """Convert, run the result on `samples`, and compare it with this model.

        `to` is "onnx", "tflite", "coreml", "keras", "tensorflow", "tensorrt" or "torch". `options` are the
        target's. With a `reference` from `nk.recorded`, the result must also give those outputs.
        """
        if check is True:  # it starts up while the converter is imported
            registry.runtime(self.file).start()
        from nbconvert_kit.api.convert import convert

        if precision is not None:
            options["precision"] = precision
        options.update(samples=samples, layout=layout, check=check, max_error=max_error, reference=reference)
        return convert(self, to, options)

    @public_call()
    def run(self, feeds: object) -> dict[str, Array]:
        """The outputs for one `{input name: array}`. A training flag that is left out means inference."""
        from nbconvert_kit.samples.fitting import fit

        given = feeds if isinstance(feeds, Mapping) else {}
        flags = {
            name: value for name, value in self.file.optional_inputs.items() if spelling(name, given) is None
        }
        specs = [spec for spec in self.inputs if spec.name not in flags]
        return registry.runtime(self.file).run([{**flags, **fit(specs, feeds)}])[0]

    @public_call()
    def profile(self, samples: object = None) -> Profile:
        """The time of each layer, under the source's names, and the peak memory."""
        from nbconvert_kit.api.profile import profile

        return profile(self, samples)

    @public_call()
    def view(self, **options: Any) -> Any:
        """Netron, inline."""
        from nbconvert_kit.display.netron import view

        return view(self, **options)

    @public_call()
    def save(self, path: str | PathLike[str]) -> Path:
        """Write the whole model or nothing. Never replaces the source, or a folder that is not a model.

        A name that ends in .py saves PyTorch or Keras source code, with the weights beside it.
        """
        from nbconvert_kit.api.save import save

        saved = save(self, path)
        check = self.conversion_check
        if check and check.verdict != "agrees":
            message = f"{saved} is saved, but its conversion is not confirmed. {check.headline}"
            warnings.warn(message, stacklevel=3)  # past `public_call`
        return saved

    @property
    def conversion_check(self) -> Comparison | None:
        """The worst check among the conversions that led here; None if there was no conversion.

        An edit since the last one leaves the model unchecked.
        """
        combined = self.history[0].model.change.parts.values()
        checks = [check for part in combined if (check := part.conversion_check)]
        edits: list[Change] = []
        for step in self.history:
            if step.model.change.fix is not None:
                edits.append(step.model.change)
            elif step.model.comparison is not None:
                checks.insert(0, step.model.comparison)
                edits.clear()
        if not checks:
            return None
        from nbconvert_kit.verify.result import Comparison
        from nbconvert_kit.verify.verdict import WORST_FIRST

        if edits:
            reason = (
                f"it was edited after its conversion ({printable(edits[0].title)}). "
                "Check it with `nk.compare(source, model)`, or edit the source and convert again."
            )
            checks.insert(0, Comparison.not_made(reason))
        return min(checks, key=lambda check: WORST_FIRST.index(check.verdict))

    def __repr__(self) -> str:
        from nbconvert_kit.inspect.interfaces import interface_rows, interfaces

        ends = interface_rows(interfaces(self.file))
        try:
            headline, findings = self.summary().headline, self.diagnose()
        except ModelError as error:
            return f"{self.format} model\n{table(ends, indent=2)}\n{error}"
        effect = ""
        if self.change.fix and self.comparison:
            effect = f"Before and after the change: {self.comparison}"
        parts = [headline, table(ends, indent=2), findings or "", self.conversion_check or "", effect]
        return "\n".join(str(part) for part in (*parts, *self.change.notes) if part)


def has_parts(model: Model) -> bool:
    """Whether its signatures are Models of their own: it has several, or one that `nk.combine` has named."""
    return bool(model.change.parts) or len(model.file.signatures) > 1 or isinstance(model.file, CombinedFile)


def check_model(value: object, function: str) -> None:
    if not isinstance(value, Model):
        raise ModelError(f"`{function}` takes a Model, not a {type(value).__name__}. Use `nk.load` first.")
