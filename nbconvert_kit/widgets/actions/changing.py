"""Actions that make a new stage."""

from collections.abc import Callable
from dataclasses import replace

import nbconvert_kit as nk
from nbconvert_kit.api.model import Model
from nbconvert_kit.core.errors import MismatchError, ModelError
from nbconvert_kit.core.findings import BlockedError, Fix
from nbconvert_kit.core.text import counted
from nbconvert_kit.display import descriptions
from nbconvert_kit.widgets import forms
from nbconvert_kit.widgets.actions.looking import show_tab
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Focus, Goal, Overlay, Session


def apply_recommended(session: Session) -> None:
    model = session.model
    goal = session.goal if session.is_diagnosed_for_goal else None

    def patched(check: bool) -> Model:
        return _with_recommended_fixes(model, goal, check)

    _patch(session, "Applying the recommended fixes", patched)


def apply_fix(session: Session, finding: int, choice: int) -> None:
    model = session.model
    fix = (session.findings or ())[finding].fixes[choice]
    _patch(session, fix.description, lambda check: model.patch(fix, check=check))


def edit(session: Session, subject: str | None, offer: int, texts: dict[str, str]) -> None:
    model = session.model
    fix = nk.fixes.offers(model, subject)[offer].make(**texts)
    _patch(session, fix.description, lambda check: model.patch(fix, check=check), overlay="after")


def convert(session: Session, source: str = "", precision: str = "", **texts: str) -> None:
    goal = session.goal
    model = session.stages.numbered(source) if source else session.to_convert
    options = forms.read([*forms.BUDGETS, *forms.CONVERT, *forms.of_target(goal.target)], texts)
    if precision:
        options["precision"] = precision
    elif not goal.is_integer_only:
        forms.check_budget(options)
    if goal.device:
        options["device"] = goal.device
    if session.samples is not None:
        options["samples"] = session.samples

    def work() -> None:
        try:
            converted = model.convert(goal.target, **options)
        except BlockedError as error:
            _show_blockers(session, model, goal, error)
        except MismatchError as error:
            _show_mismatch(session, error)
        else:
            session.tab = "compare"
            _show_new_stage(session, model, converted)

    session.start(f"Converting to {goal.title}", work)


def choose_option(session: Session, source: int, index: int) -> None:
    """Make a result of `nk.tradeoffs` a stage."""
    measured = session.stages.numbered(source)
    model = session.tradeoffs[measured][index].model
    assert model, "only an option with a model has a button"
    _show_new_stage(session, measured, model)


def _show_new_stage(session: Session, before: Model, model: Model, overlay: Overlay = "") -> None:
    """Show a new stage, and say what its check found."""
    added = model.history[len(before.history) :]
    session.enter(model, Focus(overlay))
    done = added[-1].title
    if len(added) > 1:
        done = f"{counted(len(added), 'step')}, the last: {done}"
    session.message = _outcome(session, f"Done: {done}.", model)


def _outcome(session: Session, text: str, model: Model) -> Message:
    """A step's own check, unless that would turn green what its conversion leaves in doubt."""
    own, conversion = model.comparison, model.conversion_check
    is_in_doubt = conversion is not None and conversion is not own and conversion.verdict != "agrees"
    if is_in_doubt and (own is None or own.verdict == "agrees"):
        return Message(text, conversion)
    if own is None:
        return Message(text)
    if own.reference is not None:
        text += f" Against {session.stages.label(own.reference)}:"
    return Message(text, own, descriptions.tone(own))


def _show_blockers(session: Session, model: Model, goal: Goal, error: BlockedError) -> None:
    session.diagnoses[model, goal] = error.findings
    session.enter(model)
    session.tab = "findings"
    blockers = counted(len(error.findings), "blocker")
    session.message = Message(f"{error.headline}: {blockers}, listed under Findings.", failed=True)


def _show_mismatch(session: Session, error: MismatchError) -> None:
    session.enter(error.model)
    session.tab = "compare"
    outcome = _outcome(session, f"Kept to look into: {error.model.change.title}.", error.model)
    steps = {"Convert with other options": lambda: show_tab(session, "convert")}
    if session.samples is None:
        steps["Choose samples"] = lambda: show_tab(session, "samples")
    session.message = replace(outcome, next_steps=steps)


def _patch(
    session: Session, title: str, make: Callable[[bool], Model], overlay: Overlay = "", check: bool = True
) -> None:
    """`make` gives the new stage, and takes `check`."""
    before = session.model

    def work() -> None:
        try:
            model = make(check)
        except ModelError as error:
            if "check=False" not in str(error):
                raise
            unchecked = {"Do it without the check": lambda: _patch(session, title, make, overlay, False)}
            session.message = replace(Message.of(error), next_steps=unchecked)
            return
        if model is before:
            session.message = Message("There was nothing to fix.")
        else:
            _show_new_stage(session, before, model, overlay)

    session.start(title, work)


def _with_recommended_fixes(model: Model, goal: Goal | None, check: bool) -> Model:
    """Those for the model itself, which `patch` finds, and then those that the goal asks for."""
    model = model.patch(check=check)
    applied: list[Fix] = []
    while goal is not None:
        findings = model.diagnose(goal.target, device=goal.device)
        offered = [finding.fixes[0] for finding in findings if finding.fixes]
        fix = next((fix for fix in offered if fix not in applied), None)
        if fix is None:
            break
        applied.append(fix)
        model = model.patch(fix, check=check)
    return model


ACTIONS = (apply_recommended, apply_fix, edit, convert, choose_option)
