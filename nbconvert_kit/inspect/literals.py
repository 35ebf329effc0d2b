"""Reads the values that people type into a form or on the command line. No code is run."""

import ast

NOT_A_LITERAL = (ArithmeticError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError)
"""What `parse_literal` may raise."""


def parse_literal(source: str | ast.expr) -> object:
    """A Python literal, whose numbers may be fractions such as 1/255."""
    tree = ast.parse(source.strip(), mode="eval") if isinstance(source, str) else source
    return ast.literal_eval(_Fractions().visit(tree))


class _Fractions(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if not isinstance(node.op, ast.Div):
            return node
        return ast.Constant(ast.literal_eval(node.left) / ast.literal_eval(node.right))
