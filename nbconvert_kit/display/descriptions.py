"""The words for a model and for a step's effect, wherever they are shown."""

from __future__ import annotations

import ast
import os
import re
from typing import TYPE_CHECKING

from nbconvert_kit.formats import registry

if TYPE_CHECKING:
    from nbconvert_kit.api.model import Model
    from nbconvert_kit.verify.result import Comparison

CHANGES_RESULTS = "changes results"
"""In place of "differs", where that is what the user asked for and no failure."""
_LOADED_FROM = re.compile(r"""nk\.load\((?P<source>'(\\.|[^'\\])*'|"(\\.|[^"\\])*")""")


def described(model: Model) -> str:
    """One side of a comparison, in a way that tells it from the other."""
    if not hasattr(model, "change"):  # from `nk.recorded`
        return "the recording"
    kind = f"the {registry.TITLES[model.format]} model"
    if model.change.before is not None:
        return f"{kind} after “{model.change.title}”"
    name = source_name(model)
    return f"{kind} from {name}" if name else f"{kind} as loaded"


def source_name(model: Model) -> str:
    """The last part of the path or URL that its history starts with; empty for a live object.

    The code has it as the user spelled it, without secrets; a cache's file is named by a hash.
    """
    given = _LOADED_FROM.search(model.history[0].code)
    if given is None:
        return ""
    return os.path.basename(os.path.abspath(ast.literal_eval(given["source"])))


def tone(comparison: Comparison) -> str:
    """The verdict or, for the check of edits that were meant to change the results, `CHANGES_RESULTS`."""
    if comparison.verdict != "differs" or comparison.broken or comparison.candidate is None:
        return comparison.verdict
    steps = _steps_since(comparison.reference, comparison.candidate)
    are_all_edits = all(step.change.fix for step in steps)
    return CHANGES_RESULTS if are_all_edits and any(map(_may_change_results, steps)) else comparison.verdict


def effect(model: Model, last: Model) -> str:
    """What the fix that made `model` did to the results; empty for a conversion, or where nothing is known.

    Fixes that are applied together share one check, which the last of them holds. It may be any of the steps
    up to `last`, and it stands on those that can have moved the results.
    """
    if model.change.fix is None:
        return ""
    later = [step.model for step in last.history[len(model.history) - 1 :]]
    holder = next((step for step in later if step.comparison), model)
    check = holder.comparison if holder.change.fix else None
    covered = _steps_since(check.reference, holder) if check else []
    if check is None or model not in covered:
        return "may change results" if _may_change_results(model) else ""

    causes = [step for step in covered if _may_change_results(step)] or [holder]
    if model not in causes:
        return ""
    if tone(check) == CHANGES_RESULTS and len(causes) > 1:
        return "may change results"
    return "same results" if check.verdict == "agrees" else tone(check)


def _steps_since(earlier: object, model: Model) -> list[Model]:
    """The models after `earlier`, up to this one; empty if it is no ancestor."""
    line = [step.model for step in model.history]
    for index, ancestor in enumerate(line):
        if ancestor.file is getattr(earlier, "file", None):
            return line[index + 1 :]
    return []


def _may_change_results(model: Model) -> bool:
    return model.change.fix is not None and not model.change.fix.keeps_results
