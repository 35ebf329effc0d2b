"""The tree of Models that a workbench has seen."""

from dataclasses import dataclass

from nbconvert_kit.api.model import Model
from nbconvert_kit.display.descriptions import described, source_name


@dataclass(frozen=True)
class Branch:
    """The stages that follow `fork`, or that stand alone if it is None."""

    fork: Model | None
    models: list[Model]


class Stages:
    """Nothing is ever dropped: a step taken from an earlier stage starts a branch."""

    def __init__(self) -> None:
        self.all: list[Model] = []
        self.names: dict[Model, str] = {}
        """Of the models that were chosen from a folder or an archive."""
        self.current: Model | None = None
        self._tip: Model | None = None

    def go_to(self, model: Model) -> None:
        self.all += [stage for stage in _ancestry(model) if stage not in self.all]
        self.current = model
        if self._tip is None or model not in _ancestry(self._tip):
            self._tip = next(stage for stage in reversed(self.all) if model in _ancestry(stage))

    def number(self, model: Model) -> int:
        """As the timeline shows it, from 1."""
        return self.all.index(model) + 1

    def numbered(self, number: int | str) -> Model:
        return self.all[int(number) - 1]

    def name(self, model: Model) -> str:
        """That of the file from which it descends."""
        loaded = model.history[0].model
        return self.names.get(loaded) or source_name(loaded) or "model"

    def title(self, model: Model) -> str:
        return f"Load {self.name(model)}" if model.change.title == "Load" else model.change.title

    def label(self, model: Model) -> str:
        """A stage's number and title. A model that is no stage, such as a live module, is described."""
        return f"{self.number(model)}. {self.title(model)}" if model in self.all else described(model)

    @property
    def next(self) -> Model | None:
        """The stage that an undo came from."""
        line = _ancestry(self._tip) if self._tip else []
        return next((stage for stage in line if stage.change.before is self.current), None)

    def branches(self) -> list[Branch]:
        """The branch in use first, then the others, newest first."""
        found: list[Branch] = []
        seen: set[Model] = set()
        for end in filter(None, (self._tip, *reversed(self.all))):
            if end not in seen:
                models = [stage for stage in _ancestry(end) if stage not in seen]
                seen.update(models)
                found.append(Branch(models[0].change.before, models))
        return found


def _ancestry(model: Model) -> list[Model]:
    """From the model that was loaded down to this one."""
    return [step.model for step in model.history]
