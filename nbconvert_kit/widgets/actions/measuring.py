"""Actions that examine or run a stage, and leave it as it is."""

import nbconvert_kit as nk
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import counted
from nbconvert_kit.widgets import forms
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Focus, Session


def diagnose(session: Session) -> None:
    model, goal = session.model, session.goal

    def work() -> None:
        session.diagnoses[model, goal] = model.diagnose(goal.target, device=goal.device)
        if session.nodes_on_cpu:
            session.focus = Focus("cpu")

    session.start(f"Diagnosing for {goal.title}", work)


def choose_samples(session: Session, path: str = "", **texts: str) -> None:
    """Without a path, samples are generated again."""
    path = path.strip()
    preprocessing = forms.read(forms.PHOTOS, texts)
    if preprocessing and not path:
        raise ModelError("Name the folder of the photos, or upload them.")
    session.samples = nk.photos(path, **preprocessing) if preprocessing else path or None
    session.samples_path = path
    session.message = None


def compare(session: Session, reference: str, layers: str = "", **texts: str) -> None:
    stages, model, samples = session.stages, session.model, session.samples
    other = stages.numbered(reference)
    scoring = forms.read(forms.SCORING, texts)

    def work() -> None:
        result = nk.compare(other, model, samples, layers=bool(layers), **scoring)
        session.comparisons[model] = result
        check = model.conversion_check
        if check and result.verdict == "differs" and other in (check.reference, model.change.before):
            session.failed_rechecks[model] = result
        session.message = Message(f"{stages.label(model)}, against {stages.label(other)}:", result)
        if result.changed:
            session.plot = "changed"
        elif result.layers:
            session.plot = "layers"

    session.start("Comparing", work)


def profile(session: Session) -> None:
    model, samples = session.model, session.samples

    def work() -> None:
        session.profiles[model] = model.profile(samples)
        if session.model is model:
            session.focus = Focus("time")

    session.start("Profiling", work)


def measure_tradeoffs(session: Session, targets: list[str], precisions: list[str], **texts: str) -> None:
    if not targets or not precisions:
        raise ModelError("Tick at least one target and one precision.")
    model, samples = session.to_convert, session.samples
    budgets = forms.read(forms.BUDGETS, texts)

    def work() -> None:
        options = nk.tradeoffs(model, targets, precisions, samples=samples, **budgets)
        session.tradeoffs[model] = options
        made = counted(sum(option.model is not None for option in options), "model")
        session.message = Message(f"Made {made} of {len(options)}. Click one to make it a stage.")

    session.start("Measuring trade-offs", work)


ACTIONS = (diagnose, choose_samples, compare, profile, measure_tradeoffs)
