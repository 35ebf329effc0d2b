"""Tests of a tensor's values that only decide whether to raise, such as `assert (x >= 0).all()`."""

import ast
import functools
import inspect
import linecache
from collections import Counter
from pathlib import Path

from torch import Tensor

from nbconvert_kit.formats.torch.substitutes.table import replaces


@replaces(Tensor.__bool__)
def passing_truth(tensor: Tensor) -> bool:
    """The answer that lets the code go on. The other leaves the module without a result to convert."""
    frame = inspect.currentframe()
    while frame and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame = frame.f_back
    if frame is None:
        return NotImplemented
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return _passing_answers(source).get(frame.f_lineno, NotImplemented)


@functools.lru_cache(maxsize=8)
def _passing_answers(source: str) -> dict[int, bool]:
    """By line, for the lines that hold nothing but such a test."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a notebook's cell with a magic in it
        return {}
    statements = (node for node in nodes if isinstance(node, ast.stmt) and not isinstance(node, ast.Raise))
    starts = Counter(statement.lineno for statement in statements)
    answers = {}
    for node in nodes:
        if not isinstance(node, ast.Assert | ast.If):
            continue
        raises_if_true = isinstance(node, ast.If)
        if isinstance(node, ast.If) and not isinstance(node.body[0], ast.Raise):
            continue
        is_negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
        for line in range(node.lineno, (node.test.end_lineno or node.lineno) + 1):
            own_starts = 1 if line == node.lineno else 0
            if starts[line] == own_starts:  # no other statement shares the line
                answers[line] = is_negated == raises_if_true
    return answers
