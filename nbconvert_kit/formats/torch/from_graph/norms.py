"""Norms that PyTorch has a layer for, and the lowered graph spells out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbconvert_kit.codegen import names
from nbconvert_kit.codegen.expressions import Member, call, formula, width
from nbconvert_kit.codegen.spelling import Spelled
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.torch.from_graph.layers import epsilon_of
from nbconvert_kit.formats.torch.from_graph.speller import TorchSpeller
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Node, Value
from nbconvert_kit.lowering.matching import Pattern, match, op
from nbconvert_kit.lowering.sizes import same_shape


def _mean_by_group(x: Pattern | str, name: str) -> Pattern:
    by_channel = op("ReduceMean", x, name=f"channel {name}")
    return op("ReduceMean", op("Reshape", by_channel, name=f"grouped {name}"), name=name)


_CENTRED = op("Sub", "x", op("ReduceMean", "x", name="mean"))
_VARIANCE = op("ReduceMean", op("Mul", _CENTRED, _CENTRED), name="variance")
_STANDARDISED = op("Mul", _CENTRED, op("Rsqrt", op("Add", _VARIANCE, "epsilon")))

_GROUP_MEAN = op("Reshape", op("Mul", _mean_by_group("x", "mean"), "ones"), name="spread mean")
_GROUP_CENTRED = op("Sub", "x", _GROUP_MEAN)
_GROUP_ROOT = op(
    "Rsqrt", op("Add", _mean_by_group(op("Mul", _GROUP_CENTRED, _GROUP_CENTRED), "variance"), "epsilon")
)
_GROUP_STANDARDISED = op(
    "Mul", _GROUP_CENTRED, op("Reshape", op("Mul", _GROUP_ROOT, "more ones"), name="spread variance")
)

_AFFINE = op("Add", op("Mul", "standardised", "scale"), "bias")
_INVERSE_ROOT = op("Rsqrt", op("Add", op("ReduceMean", op("Mul", "x", "x"), name="mean"), "epsilon"))
_RMS_NORMS = (
    op("Mul", op("Mul", "x", _INVERSE_ROOT), "scale"),
    op("Mul", op("Mul", _INVERSE_ROOT, "x"), "scale"),
)

_SHIFTED = op("Sub", "x", op("ReduceMax", "x", name="peak"))
_LOG_SOFTMAX = op("Sub", _SHIFTED, op("Log", op("ReduceSum", op("Exp", _SHIFTED), name="total")))


def spelled(speller: TorchSpeller, node: Node) -> Spelled | None:
    """For the last node of one of them."""
    if node.output.dtype != FLOAT:
        return None
    return _rms_norm(speller, node) or _group_norm(speller, node) or _log_softmax(speller, node)


def _axes(reduced: Value) -> tuple[int, ...]:
    return reduced.node["axes"] if reduced.node else ()


def _rms_norm(speller: TorchSpeller, node: Node) -> Spelled | None:
    found = match(_RMS_NORMS[0], node.output) or match(_RMS_NORMS[1], node.output)
    if not found:
        return None
    x, scale, epsilon = found["x"], found["scale"], ops.number(found["epsilon"])
    if (
        epsilon is None
        or _axes(found["mean"]) != (x.rank - 1,)
        or not _is_own_vector(speller, scale, x, x.rank - 1)
    ):
        return None
    constructor = call("nn.RMSNorm", width("in_features", x.shape[-1]), eps=epsilon_of(epsilon, ...))
    member = Member("norm", constructor, {"weight": _vector(scale)}, names.weight_path(scale))
    return Spelled(call(formula("{}", member), speller.tensor(x)), "LayerNorm")


def _is_own_vector(speller: TorchSpeller, constant: Value, x: Value, axis: int) -> bool:
    """Whether it is a learned number for each position along this axis, and serves nothing else."""
    shape = [size if other == axis else 1 for other, size in enumerate(x.shape)]
    is_own = constant in speller.facts.trained and speller.facts.is_private(constant)
    return is_own and same_shape(constant.shape, shape)


class _Groups(NamedTuple):
    x: Value
    number: int
    epsilon: float


def _groups_of(standardised: Value) -> _Groups | None:
    """An instance norm has as many as there are channels."""
    found = match(_STANDARDISED, standardised) or match(_GROUP_STANDARDISED, standardised)
    epsilon = ops.number(found["epsilon"]) if found else None
    if not found or epsilon is None or not 3 <= found["x"].rank <= 5 or type(found["x"].shape[1]) is not int:
        return None
    x = found["x"]
    spatial = tuple(axis for axis in range(2, x.rank) if x.shape[axis] != 1)
    if "ones" in found:
        number = _number_of_groups(found, spatial)
    else:
        number = {spatial: x.shape[1], (1, *spatial): 1}.get(_axes(found["mean"]))
    is_uniform = _axes(found["mean"]) == _axes(found["variance"])
    return _Groups(x, number, epsilon) if number and spatial and is_uniform else None


def _number_of_groups(found: Mapping[str, Value], spatial: tuple[int, ...]) -> int | None:
    """If each mean is taken over the image, then over a group's channels, and is spread over those again."""
    batch, channels = found["x"].shape[:2]
    grouped = found["grouped mean"]
    number = grouped.known_shape[1] if grouped.rank == 3 else None
    if not number or not all(np.all(found[name].data == 1) for name in ("ones", "more ones")):
        return None
    for name in ("mean", "variance"):
        is_grouped = same_shape(found[f"grouped {name}"].shape, (batch, number, channels // number))
        is_spread = same_shape(found[f"spread {name}"].shape, found[f"channel {name}"].shape)
        has_axes = _axes(found[f"channel {name}"]) == spatial and _axes(found[name]) == (2,)
        if not (is_grouped and is_spread and has_axes):
            return None
    return number


def _vector(constant: Value) -> Array:
    assert constant.data is not None
    return constant.data.ravel()


def _group_norm(speller: TorchSpeller, node: Node) -> Spelled | None:
    affine = match(_AFFINE, node.output)
    groups = _groups_of(affine["standardised"] if affine else node.output)
    if groups is None:
        return None
    x, channels, epsilon = speller.tensor(groups.x), groups.x.shape[1], epsilon_of(groups.epsilon)
    is_instance_norm = groups.number == channels
    if affine and all(_is_own_vector(speller, affine[name], groups.x, 1) for name in ("scale", "bias")):
        size = width("out_channels", channels)
        if is_instance_norm:
            constructor = call(f"nn.InstanceNorm{groups.x.rank - 2}d", size, eps=epsilon, affine=True)
        else:
            constructor = call("nn.GroupNorm", width("groups", groups.number), size, eps=epsilon)
        weights = {"weight": _vector(affine["scale"]), "bias": _vector(affine["bias"])}
        member = Member("norm", constructor, weights, names.weight_path(affine["scale"]))
        return Spelled(call(formula("{}", member), x), "BatchNorm")
    if affine and not (np.all(affine["scale"].data == 1) and np.all(affine["bias"].data == 0)):
        return None
    if not same_shape(groups.x.shape, node.output.shape):
        return None
    if is_instance_norm:
        return Spelled(call("F.instance_norm", x, eps=epsilon), "BatchNorm")
    return Spelled(call("F.group_norm", x, width("groups", groups.number), eps=epsilon), "BatchNorm")


def _log_softmax(speller: TorchSpeller, node: Node) -> Spelled | None:
    found = match(_LOG_SOFTMAX, node.output)
    if not found or _axes(found["peak"]) != _axes(found["total"]) or len(_axes(found["peak"])) != 1:
        return None
    return Spelled(call("F.log_softmax", speller.tensor(found["x"]), *_axes(found["peak"])), "Softmax")
