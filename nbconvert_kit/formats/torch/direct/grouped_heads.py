"""Attention in which several heads share their keys and values, without copying those for each head."""

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder


def product_by_groups(builder: TorchBuilder, left: Symbol, right: Symbol) -> str | None:
    """If `right` repeats each of its heads, the heads of `left` that meet one become further rows of one.

    Before:  left [b, h * g, q, d] @ repeat(right [b, h, d, k], g)
    After:   left [b, h, g * q, d] @ right, and then a reshape
    """
    if left.rank != 4 or left.shape[:2] != right.shape[:2]:
        return None
    untransposed = _source(builder, right, "Transpose")
    shared = _before_repeating(builder, untransposed or right)
    if shared is None:
        return None
    operand = builder.add("Transpose", shared, perm=[0, 1, 3, 2]) if untransposed else shared
    rows = builder.reshape(left, [0, shared.shape[1], -1, left.shape[-1]])
    return builder.reshape(builder.add("MatMul", rows, operand), [0, *builder.result.shape[1:]])


def _before_repeating(builder: TorchBuilder, repeated: Symbol) -> Symbol | None:
    """[b, h, k, d] -> Unsqueeze [b, h, 1, k, d] -> Expand [b, h, g, k, d] -> Reshape [b, h * g, k, d]"""
    expanded = _source(builder, repeated, "Reshape")
    unsqueezed = expanded and _source(builder, expanded, "Expand")
    shared = unsqueezed and _source(builder, unsqueezed, "Unsqueeze")
    if not (expanded and unsqueezed and shared) or shared.rank != 4:
        return None
    batch, heads, *matrix = shared.shape
    groups = expanded.shape[2]
    shapes = (batch, heads, 1, *matrix), (batch, heads, groups, *matrix), (batch, heads * groups, *matrix)
    return shared if (unsqueezed.shape, expanded.shape, repeated.shape) == shapes else None


def _source(builder: TorchBuilder, x: Symbol, op: str) -> Symbol | None:
    made_by, source = builder.sources.get(x.name, ("", None))
    return source if made_by == op else None
