"""Lays out lines as ruff's formatter does with its default settings, which users need not have."""

import ast
import re
from collections.abc import Sequence

LINE_LENGTH = 88
INDENT = "    "
DEFAULT = "__default__"
"""Stands for the value of a keyword argument that is left out."""


class _Tidier(ast.NodeTransformer):
    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        is_default = isinstance(node.value, ast.Name) and node.value.id == DEFAULT
        return None if is_default else self.generic_visit(node)

    def visit_Slice(self, node: ast.Slice) -> ast.AST:
        """A colon has spaces around it if a bound is more than a name or a number."""
        self.generic_visit(node)
        bounds = [node.lower, node.upper, *([node.step] if node.step else [])]
        texts = ["" if bound is None else ast.unparse(bound) for bound in bounds]
        if all(re.fullmatch(r"-?\w*", text) for text in texts):
            return node
        return ast.Name(" : ".join(texts).replace(":  :", "::").strip())


def _text(node: ast.AST) -> str:
    """No string in our code holds a quote."""
    text = ast.unparse(node).replace("'", '"')
    if isinstance(node, ast.Call) and [type(argument) for argument in node.args] == [ast.GeneratorExp]:
        text = _text(node.func) + _text(node.args[0])
    return re.sub(r"(?<=\de)\+(?=\d)", "", text)


def _parsed(expression: str) -> ast.expr:
    return _Tidier().visit(ast.parse(expression, mode="eval").body)


def tidied(expression: str) -> str:
    """On one line, without needless brackets."""
    return _text(_parsed(expression))


def lines_of(depth: int, before: str, expression: str, after: str = "") -> list[str]:
    """`before`, the expression and `after`, broken at brackets if they don't fit on one line."""
    node = _parsed(expression)
    if before and isinstance(node, ast.Tuple) and len(node.elts) > 1:
        bare = f"{INDENT * depth}{before}{_text(node)[1:-1]}{after}"
        if len(bare) <= LINE_LENGTH:
            return [bare]
    return _broken(INDENT * depth, before, node, after)


def _broken(margin: str, before: str, node: ast.AST, after: str) -> list[str]:
    line = f"{margin}{before}{_text(node)}{after}"
    if len(line) <= LINE_LENGTH:
        return [line]
    if isinstance(node, ast.keyword):
        return _broken(margin, f"{before}{node.arg}=", node.value, after)
    if isinstance(node, ast.Tuple | ast.List):
        opening, closing = "()" if isinstance(node, ast.Tuple) else "[]"
        return _one_on_each_line(margin, before + opening, node.elts, closing + after)
    if isinstance(node, ast.Call):
        return _broken_call(margin, before, node, after)
    if isinstance(node, ast.BinOp) and isinstance(node.right, ast.Call):
        left = _text(node).removesuffix(_text(node.right))
        return _broken_call(margin, before + left, node.right, after)
    return [f"{margin}{before}(", f"{margin}{INDENT}{_text(node)}", f"{margin}){after}"]


def _broken_call(margin: str, before: str, node: ast.Call, after: str) -> list[str]:
    function = _text(node.func)
    may_share_line = True
    first = node.func.value if isinstance(node.func, ast.Attribute) else node.func
    if isinstance(first, ast.Call) and first.args + first.keywords:  # such as a layer that is made and called
        after = _text(node).removeprefix(_text(first)) + after
        # Without a last comma, ruff would rather break the second pair of brackets, if it is reached.
        may_share_line = len(f"{margin}{before}{function}(") > LINE_LENGTH
        node, function = first, _text(first.func)
    arguments = [*node.args, *node.keywords]
    shared = f"{margin}{INDENT}{_text(node)[len(function) + 1 : -1]}"
    if may_share_line and len(shared) <= LINE_LENGTH:
        return [f"{margin}{before}{function}(", shared, f"{margin}){after}"]
    if arguments and isinstance(generator := arguments[0], ast.GeneratorExp):
        inner = margin + INDENT
        clause = inner + _text(generator.generators[0]).strip()
        return [
            f"{margin}{before}{function}(",
            *_broken(inner, "", generator.elt, ""),
            clause,
            f"{margin}){after}",
        ]
    return _one_on_each_line(margin, f"{before}{function}(", arguments, f"){after}")


def _one_on_each_line(margin: str, opening: str, items: Sequence[ast.AST], closing: str) -> list[str]:
    lines = [margin + opening]
    for item in items:
        lines += _broken(margin + INDENT, "", item, ",")
    return [*lines, margin + closing]
