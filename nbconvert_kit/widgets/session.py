"""What a workbench holds and shows. Panels read it; actions change it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nbconvert_kit.api.model import Model
from nbconvert_kit.core.findings import Findings
from nbconvert_kit.display.scene import own_names
from nbconvert_kit.formats import registry
from nbconvert_kit.widgets.files import Browser
from nbconvert_kit.widgets.jobs import Job, Jobs
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.stages import Stages
from nbconvert_kit.widgets.transfers import Download, Upload

if TYPE_CHECKING:
    from nbconvert_kit.api.profile import Profile
    from nbconvert_kit.api.tradeoffs import Tradeoffs
    from nbconvert_kit.verify.result import Comparison
    from nbconvert_kit.widgets.search import Hits

Overlay = Literal["", "before", "after", "errors", "time", "cpu"]
"""What the graph marks: nothing, a side of the last step, each layer's error or time, or CPU fall-backs."""
FALLS_TO_CPU = "cpu-fallback"
"""The code of the findings that name layers which a device leaves to the CPU."""


@dataclass
class Focus:
    """What the user is looking at in the current stage."""

    overlay: Overlay = ""
    highlighted: tuple[str, ...] = ()
    query: str = ""
    hits: list[Hits] | None = None
    picked: str | None = None
    """A node, input, output or weight."""


@dataclass(frozen=True)
class Goal:
    """What models are diagnosed for and converted to."""

    target: str = "tflite"
    device: str | None = None

    @property
    def title(self) -> str:
        format = registry.FORMATS[self.target]
        return f"{format.title} on {format.devices[self.device].title}" if self.device else format.title

    @property
    def is_integer_only(self) -> bool:
        return self.device is not None and registry.FORMATS[self.target].devices[self.device].is_integer_only


@dataclass(frozen=True, eq=False)
class Opening:
    """The arguments of `nk.load`."""

    source: object
    options: Mapping[str, Any] = field(default_factory=dict)


class Session:
    """`changed` draws all panels again, and `progressed` only the bar that shows progress."""

    def __init__(self, changed: Callable[[], None], progressed: Callable[[], None]) -> None:
        self.changed, self.progressed = changed, progressed
        self.stages = Stages()
        self.jobs = Jobs(changed)
        self.transfers: dict[str, Upload | Download] = {}
        self.message: Message | None = None

        self.tab = "open"
        self.focus = Focus()
        self.browser = Browser()
        self.goal = Goal()
        self.plot = "scatter"
        self.cost = "size"
        self.samples: object = None
        self.samples_path = ""
        self.unopened = ""
        """A path that could not be opened, for another try with options."""

        self.openings: dict[Model, Opening] = {}
        self.diagnoses: dict[tuple[Model, Goal | None], Findings] = {}
        self.comparisons: dict[Model, Comparison] = {}
        self.failed_rechecks: dict[Model, Comparison] = {}
        """Comparisons made here in which a converted model differed from its source after all."""
        self.profiles: dict[Model, Profile] = {}
        self.tradeoffs: dict[Model, Tradeoffs] = {}
        self.saved: dict[Model, Path] = {}

    # The current stage

    @property
    def model(self) -> Model:
        assert self.stages.current is not None
        return self.stages.current

    @property
    def loaded(self) -> Model:
        """The first stage of the current one's history."""
        return self.model.history[0].model

    @property
    def drawn(self) -> Model:
        before = self.model.change.before
        return before if before and self.focus.overlay == "before" else self.model

    @property
    def to_convert(self) -> Model:
        """The stage that Convert starts from: a second try must not convert the result of the first."""
        model = self.model
        while model.change.before and model.change.code.startswith("model = model.convert("):
            model = model.change.before
        return model

    @property
    def comparison(self) -> Comparison | None:
        return self.comparisons.get(self.model, self.model.comparison)

    @property
    def tradeoffs_source(self) -> Model | None:
        """The latest stage on the way to the current one whose trade-offs were measured."""
        for step in reversed(self.model.history):
            if step.model in self.tradeoffs:
                return step.model
        return None

    @property
    def is_diagnosed_for_goal(self) -> bool:
        return (self.model, self.goal) in self.diagnoses

    @property
    def findings(self) -> Findings | None:
        """For the goal once that has been asked for; None while the diagnosis is under way."""
        return self.diagnoses.get((self.model, self.goal if self.is_diagnosed_for_goal else None))

    @property
    def nodes_on_cpu(self) -> tuple[str, ...]:
        fallbacks = [finding for finding in self.findings or () if finding.code == FALLS_TO_CPU]
        names = [name for finding in fallbacks for name in finding.nodes]
        return own_names(self.model.file.outline, names) if names else ()

    @property
    def overlays(self) -> dict[Overlay, str]:
        """Those that have something to show, with their labels."""
        found: dict[Overlay, str] = {"": "Graph"}
        if self.model.change.before:
            found.update({"before": "Before", "after": "After"})
        if self.comparison and self.comparison.layers:
            found["errors"] = "Errors"
        if self.model in self.profiles:
            found["time"] = "Time"
        if self.nodes_on_cpu:
            found["cpu"] = "CPU"
        return found

    def check_of(self, model: Model) -> Comparison | None:
        """The verdict to show beside a converted model."""
        return self.failed_rechecks.get(model, model.conversion_check)

    # What actions share

    def enter(self, model: Model, focus: Focus | None = None) -> None:
        """Show the stage at once, then diagnose it."""
        self.focus = focus or Focus()
        self.stages.go_to(model)
        if (model, None) not in self.diagnoses:
            self.changed()
            self.diagnoses[model, None] = model.diagnose()

    def start(self, title: str, work: Callable[[], None], *, may_wait: bool = False) -> None:
        """Do `work` in the background."""

        def run() -> None:
            self.message = None
            self.attempt(work)

        self.jobs.start(Job(title, run, self.progressed), may_wait=may_wait)

    def attempt(self, work: Callable[[], None]) -> None:
        """An error in a widget's handler would go to a log that nobody sees."""
        try:
            work()
        except Exception as error:
            self.message = Message.of(error)
