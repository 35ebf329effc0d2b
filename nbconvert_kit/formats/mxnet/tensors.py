"""Rules for arithmetic, and for the operators that move values."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Size
from nbconvert_kit.formats.mxnet.symbol import MAX_OUTPUTS
from nbconvert_kit.formats.mxnet.table import RULES, NetBuilder, Sizes, rule, sizes_of
from nbconvert_kit.hub.builder import Value
from nbconvert_kit.hub.composites import BEFORE_START, END

_REGRESSION_LOSSES = ("LinearRegressionOutput", "MAERegressionOutput")
_UNARY = {
    "Identity": ("_copy", "BlockGrad", "MakeLoss", "make_loss", *_REGRESSION_LOSSES),
    "Sigmoid": ("sigmoid", "LogisticRegressionOutput"),
    "Neg": ("negative",),
    "Flatten": ("Flatten",),
    **{name.title(): (name,) for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "reciprocal")},
    **{name.title(): (name,) for name in ("relu", "sign", "sin", "softsign", "sqrt", "tanh")},
}
_BINARY = {
    "Add": ("elemwise_add", "_Plus", "_plus", "broadcast_add", "_plus_scalar", "_PlusScalar"),
    "Sub": ("elemwise_sub", "_Minus", "_minus", "broadcast_sub", "_minus_scalar", "_MinusScalar"),
    "Mul": ("elemwise_mul", "_Mul", "_mul", "broadcast_mul", "_mul_scalar", "_MulScalar"),
    "Div": ("elemwise_div", "_Div", "_div", "broadcast_div", "_div_scalar", "_DivScalar"),
    "Pow": ("_power", "broadcast_power", "_power_scalar"),
    "Max": ("_maximum", "_Maximum", "broadcast_maximum", "_maximum_scalar"),
    "Min": ("_minimum", "_Minimum", "broadcast_minimum", "_minimum_scalar"),
    "Equal": ("_equal", "broadcast_equal", "_equal_scalar"),
    "Greater": ("_greater", "broadcast_greater", "_greater_scalar"),
    "GreaterOrEqual": ("_greater_equal", "broadcast_greater_equal", "_greater_equal_scalar"),
    "Less": ("_lesser", "broadcast_lesser", "_lesser_scalar"),
    "LessOrEqual": ("_lesser_equal", "broadcast_lesser_equal", "_lesser_equal_scalar"),
}
_WITH_SCALAR_FIRST = {"_rminus_scalar": "Sub", "_rdiv_scalar": "Div", "_rpower_scalar": "Pow"}


def _unary(onnx_op: str, builder: NetBuilder, x: str) -> str:
    return builder.add(onnx_op, x)


def _binary(
    onnx_op: str,
    builder: NetBuilder,
    x: str,
    y: str | None = None,
    *,
    scalar: float | None = None,
    is_int: bool = False,
) -> str:
    other = builder.like(x, float(str(scalar))) if y is None else y
    result = builder.add(onnx_op, x, other)
    dtype = builder.spec(x).dtype  # which a comparison keeps
    return result if builder.spec(result).dtype == dtype else builder.add("Cast", result, to=dtype)


def _with_scalar_first(
    onnx_op: str, builder: NetBuilder, x: str, *, scalar: float, is_int: bool = False
) -> str:
    return builder.add(onnx_op, builder.like(x, scalar), x)


def _reduction(
    onnx_op: str,
    builder: NetBuilder,
    x: str,
    *,
    axis: Sizes | None = None,
    keepdims: bool = False,
    exclude: bool = False,
) -> str:
    axes = list(range(builder.rank(x)))
    if axis not in (None, ()):
        chosen = {axes[index] for index in sizes_of(axis)}
        axes = sorted(set(axes) - chosen if exclude else chosen)
    reduced = builder.add(onnx_op, x, axes, keepdims=int(keepdims), noop_with_empty_axes=1)
    return _with_an_axis(builder, reduced)


def _with_an_axis(builder: NetBuilder, x: str) -> str:
    """MXNet has no scalars."""
    return x if builder.rank(x) else builder.reshape(x, 1)


for _onnx_op, _ops in _UNARY.items():
    rule(*_ops)(partial(_unary, _onnx_op))
for _onnx_op, _ops in _BINARY.items():
    rule(*_ops)(partial(_binary, _onnx_op))
for _op, _onnx_op in _WITH_SCALAR_FIRST.items():
    RULES[_op] = partial(_with_scalar_first, _onnx_op)
for _op in ("sum", "mean", "max", "min", "prod"):
    RULES[_op] = partial(_reduction, f"Reduce{_op.title()}")


@rule("square")
def square(builder: NetBuilder, x: str) -> str:
    return builder.add("Mul", x, x)


@rule("rsqrt")
def rsqrt(builder: NetBuilder, x: str) -> str:
    return builder.add("Reciprocal", builder.add("Sqrt", x))


@rule("add_n", "ElementWiseSum")
def add_n(builder: NetBuilder, *terms: str) -> str:
    return builder.add("Sum", *terms)


@rule("clip")
def clip(builder: NetBuilder, x: str, *, a_min: float, a_max: float) -> str:
    return builder.add("Clip", x, builder.like(x, a_min), builder.like(x, a_max))


@rule("Cast", "amp_cast")
def cast(builder: NetBuilder, x: str, *, dtype: str) -> str:
    return builder.add("Cast", x, to=np.dtype(dtype))


@rule("where")
def where(builder: NetBuilder, condition: str, x: str, y: str) -> str:
    """A vector of conditions chooses whole rows."""
    missing = list(range(builder.rank(condition), builder.rank(x)))
    mask = builder.cast(condition, bool)
    return builder.add("Where", builder.add("Unsqueeze", mask, missing) if missing else mask, x, y)


@rule("argmax")
def argmax(builder: NetBuilder, x: str, *, axis: int, keepdims: bool = False) -> str:
    if axis is None:
        raise UnsupportedError("without an axis is not translated")
    indices = builder.add("ArgMax", x, axis=axis, keepdims=int(keepdims))
    return _with_an_axis(builder, builder.add("Cast", indices, to=builder.spec(x).dtype))


def _product(
    rank: int, builder: NetBuilder, x: str, y: str, *, transpose_a: bool = False, transpose_b: bool = False
) -> str:
    if builder.rank(x) != rank or builder.rank(y) != rank:
        raise UnsupportedError(f"is translated only for tensors of {rank} axes")
    order = [*range(rank - 2), rank - 1, rank - 2]
    x = builder.add("Transpose", x, perm=order) if transpose_a else x
    y = builder.add("Transpose", y, perm=order) if transpose_b else y
    return builder.add("MatMul", x, y)


RULES.update(dot=partial(_product, 2), batch_dot=partial(_product, 3))


@rule("_zeros")
def zeros(builder: NetBuilder, *, shape: Sizes, dtype: str = "float32") -> str:
    """A size of 0, as in a recurrent layer's first state, is the reader's: 1 broadcasts to that."""
    return builder.full([size or 1 for size in sizes_of(shape)], np.zeros((), dtype))


def _filled_like(number: int, builder: NetBuilder, x: str) -> str:
    result = builder.full(builder.sizes(x), builder.like(x, number))
    builder.declare(result, builder.spec(x))
    return result


RULES.update(zeros_like=partial(_filled_like, 0), ones_like=partial(_filled_like, 1))


@rule("Concat", "_rnn_param_concat")
def concat(builder: NetBuilder, *parts: str, dim: int = 1) -> str:
    if all(part in builder.constants for part in parts):  # as Gluon joins a recurrent layer's weights
        return builder.constant(np.concatenate([builder.constants[part] for part in parts], dim))
    return builder.add("Concat", *parts, axis=dim)


@rule("stack")
def stack(builder: NetBuilder, *parts: str, axis: int = 0) -> str:
    return builder.add("Concat", *(builder.add("Unsqueeze", part, [axis]) for part in parts), axis=axis)


@rule("SliceChannel")
def split(
    builder: NetBuilder, x: str, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
) -> list[str]:
    size = builder.shape(x)[axis]
    if not 0 < num_outputs <= MAX_OUTPUTS or (isinstance(size, int) and size % num_outputs):
        raise ValueError(f"a size of {size} has no {num_outputs} equal parts")
    parts = builder.add_many("Split", x, outputs=num_outputs, axis=axis, num_outputs=num_outputs)
    return [builder.add("Squeeze", part, [axis]) for part in parts] if squeeze_axis else parts


@rule("slice")
def slice_(builder: NetBuilder, x: str, *, begin: Sizes, end: Sizes, step: Sizes = ()) -> str:
    """A bound or a step may be None."""
    axes, starts, ends, steps = [], [], [], []
    given = zip(sizes_of(begin), sizes_of(end), sizes_of(step, len(sizes_of(begin)), 1), strict=True)
    for axis, (start, stop, stride) in enumerate(given):
        stride = stride or 1
        first, last = (0, END) if stride > 0 else (-1, BEFORE_START)
        axes.append(axis)
        starts.append(first if start is None else start)
        ends.append(last if stop is None else stop)
        steps.append(stride)
    return builder.add("Slice", x, starts, ends, axes, steps)


@rule("slice_axis")
def slice_axis(builder: NetBuilder, x: str, *, axis: int, begin: int, end: int | None = None) -> str:
    return builder.add("Slice", x, [begin], [END if end is None else end], [axis])


def _window(builder: NetBuilder, x: str, axes: Sequence[int], starts: Value, sizes: Sequence[Value]) -> str:
    result = builder.add("Slice", x, starts, builder.fold("Add", starts, builder.join(*sizes)), list(axes))
    if any(isinstance(part, str) for part in (starts, *sizes)):
        shape = list(builder.shape(x))
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = _fixed(size)
        builder.declare_shape(result, x, shape)
    return result


def _fixed(size: Value) -> int | None:
    return None if isinstance(size, str) else int(size.item())


def _size(builder: NetBuilder, x: str, axis: int) -> Value:
    axis = range(builder.rank(x))[axis]
    return builder.sizes(x, axis, axis + 1)


@rule("slice_like")
def slice_like(builder: NetBuilder, x: str, like: str, *, axes: Sizes = ()) -> str:
    everything = range(builder.rank(x))
    chosen = everything if axes == () else [everything[axis] for axis in sizes_of(axes)]
    sizes = [_size(builder, like, axis) for axis in chosen]
    return _window(builder, x, chosen, np.zeros(len(chosen), np.int64), sizes)


@rule("Crop")
def crop(
    builder: NetBuilder,
    x: str,
    like: str | None = None,
    *,
    offset: Sizes = (0, 0),
    h_w: Sizes = (0, 0),
    center_crop: bool = False,
) -> str:
    sizes = [_size(builder, like, axis) if like else np.array([h_w[axis - 2]], np.int64) for axis in (2, 3)]
    starts: Value = np.array(offset, np.int64)
    if center_crop:
        spare = builder.fold("Sub", builder.sizes(x, 2), builder.join(*sizes))
        starts = builder.add("Div", spare, 2) if isinstance(spare, str) else spare // 2
    return _window(builder, x, [2, 3], starts, sizes)


@rule("Pad")
def pad(builder: NetBuilder, x: str, *, mode: str, pad_width: Sizes, constant_value: float = 0) -> str:
    widths = sizes_of(pad_width)
    return builder.add("Pad", x, widths[::2] + widths[1::2], builder.like(x, constant_value), mode=mode)


@rule("Reshape")
def reshape(
    builder: NetBuilder,
    x: str,
    *,
    shape: Sizes = (),
    reverse: bool = False,
    target_shape: Sizes = (),
    keep_highest: bool = False,
) -> str:
    codes = sizes_of(shape, 0)
    if not codes:  # the older form, in which 0 is the size to work out
        codes = [size or -1 for size in sizes_of(target_shape)]
        codes[0] = 0 if keep_highest else codes[0]
    order = -1 if reverse else 1
    old = [_size(builder, x, axis) for axis in range(builder.rank(x))]
    new = _decoded(builder, codes[::order], old[::order])[::order]
    if x in builder.constants:
        return builder.constant(builder.constants[x].reshape(builder.join(*new)))

    # A free size that keeps its place is a 0 in ONNX, so that the new shape is often a constant.
    free = [size for size in old if isinstance(size, str)]
    is_kept = [
        isinstance(size, str) and size is before
        for size, before in zip(new, old + [""] * len(new), strict=False)
    ]
    result = builder.reshape(x, *(0 if kept else size for size, kept in zip(new, is_kept, strict=True)))
    known: list[Size] = [
        builder.shape(x)[axis] if is_kept[axis] else _fixed(size) for axis, size in enumerate(new)
    ]
    if -1 in known:
        has_every_free_size = sorted(free) == sorted(size for size in new if isinstance(size, str))
        rest = _fixed_product(old) // -_fixed_product(new)
        known[known.index(-1)] = rest if has_every_free_size else None
    if free:
        builder.declare_shape(result, x, known)
    elif math.prod(size for size in known if isinstance(size, int)) != _fixed_product(old):
        raise ValueError(f"{list(builder.shape(x))} can't take the shape {codes}")
    return result


def _fixed_product(sizes: Sequence[Value]) -> int:
    return math.prod(_fixed(size) or 1 for size in sizes)


def _decoded(builder: NetBuilder, codes: list[int], old: list[Value]) -> list[Value]:
    """0 copies a size, -1 is worked out, -2 copies the rest, -3 merges two, and -4 splits one in two."""
    codes, old = list(codes), list(old)
    new: list[Value] = []
    while codes:
        code = codes.pop(0)
        if code == 0:
            new.append(old.pop(0))
        elif code == -2:
            new += old
            old.clear()
        elif code == -3:
            new.append(builder.fold("Mul", old.pop(0), old.pop(0)))
        elif code == -4:
            whole, parts = old.pop(0), [codes.pop(0), codes.pop(0)]
            given = max(*parts, 1)
            rest = builder.add("Div", whole, given) if isinstance(whole, str) else whole // given
            new += [rest if part == -1 else np.array([part], np.int64) for part in parts]
        else:
            new.append(np.array([code], np.int64))
            del old[:1]
    return new


@rule("reshape_like")
def reshape_like(builder: NetBuilder, x: str, like: str) -> str:
    result = builder.reshape(x, builder.sizes(like))
    builder.declare_shape(result, x, builder.shape(like))
    return result


@rule("broadcast_like")
def broadcast_like(builder: NetBuilder, x: str, like: str) -> str:
    result = builder.add("Expand", x, builder.sizes(like))
    builder.declare_shape(result, x, builder.shape(like))
    return result


@rule("transpose")
def transpose(builder: NetBuilder, x: str, *, axes: Sizes = ()) -> str:
    everything = range(builder.rank(x))
    order = sizes_of(axes, 0) or everything[::-1]
    return builder.add("Transpose", x, perm=[everything[axis] for axis in order])


@rule("expand_dims")
def expand_dims(builder: NetBuilder, x: str, *, axis: int) -> str:
    return builder.add("Unsqueeze", x, [axis])


@rule("squeeze")
def squeeze(builder: NetBuilder, x: str, *, axis: Sizes | None = None) -> str:
    if axis is None and not builder.spec(x).is_static:
        raise UnsupportedError("without an axis needs fixed sizes, which `inputs={name: shape}` gives")
    return _with_an_axis(builder, builder.add("Squeeze", x, None if axis is None else sizes_of(axis)))


@rule("tile")
def tile(builder: NetBuilder, x: str, *, reps: Sizes) -> str:
    repeats = sizes_of(reps)
    missing = len(repeats) - builder.rank(x)
    if missing > 0:
        x = builder.add("Unsqueeze", x, list(range(missing)))
    return builder.add("Tile", x, [1] * -missing + repeats)


@rule("repeat")
def repeat(builder: NetBuilder, x: str, *, repeats: int, axis: int) -> str:
    rank = builder.rank(x)
    axis = range(rank)[axis]
    spread = builder.add("Unsqueeze", x, [axis + 1])
    tiled = builder.add("Tile", spread, [repeats if index == axis + 1 else 1 for index in range(rank + 1)])
    return reshape(builder, tiled, shape=(*[0] * axis, -3, -2))


@rule("depth_to_space")
def depth_to_space(builder: NetBuilder, x: str, *, block_size: int) -> str:
    return builder.add("DepthToSpace", x, blocksize=block_size)
