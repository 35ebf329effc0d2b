"""The table of rules, one for each MXNet operator."""

import inspect
from collections.abc import Iterable, Sequence

from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.refusals import Refusals, UnsupportedError
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.core.table import Table
from nbconvert_kit.hub.builder import Builder
from nbconvert_kit.hub.layered.refusals import WeightsError

Sizes = tuple[int, ...]

RULES = Table()
"""A rule takes a NetBuilder and the node's inputs. Its keywords are the attributes, with MXNet's defaults."""
rule = RULES.entry

_WITHOUT_EFFECT = frozenset(
    {"workspace", "cudnn_tune", "cudnn_off", "ctx", "ctx_group", "force_mirroring", "mirror_stage", "mirror"}
    | {"lr_mult", "wd_mult", "weight_lr_mult", "weight_wd_mult", "bias_lr_mult", "bias_wd_mult"}
    | {"num_args", "no_bias", "sparse_grad", "momentum", "use_global_stats", "output_mean_var", "key", "ndev"}
    | {"grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha"}
    | {"valid_thresh"}
)
"""Attributes for training or for speed, and those that a node's inputs imply."""


class NetBuilder(Builder):
    def __init__(self, reserved: Iterable[str], refusals: Refusals) -> None:
        super().__init__(reserved=reserved, refusals=refusals)
        self.dense_widths: list[tuple[Size, int]] = []
        """For each dense layer so far, the features that it gets and those that its weight takes."""

    def declare_shape(self, name: str, typed_like: str, shape: Sequence[Size]) -> None:
        """Where ONNX's inference would lose sizes that later layers need."""
        self.declare(name, TensorSpec(name, self.spec(typed_like).dtype, tuple(shape)))

    def check_weight(self, weight: str | None, *wanted: Size) -> None:
        """A free size in `wanted` fits any."""
        if weight is None:
            return
        shape = self.shape(weight)
        pairs = zip(shape, wanted, strict=False)
        if len(shape) != len(wanted) or any(isinstance(need, int) and size != need for size, need in pairs):
            raise WeightsError(f"needs {weight!r} in the shape {list(wanted)}, and gets {list(shape)}")


def apply(builder: NetBuilder, node: Node, inputs: Sequence[str]) -> Sequence[str]:
    """An attribute that the rule doesn't know may change the result, so it is refused."""
    function = RULES[node.op]
    known = inspect.signature(function).parameters
    settings = {}
    for key, value in node.attributes.items():
        if key in known:
            settings[key] = value
        elif key not in _WITHOUT_EFFECT and not key.startswith("__") and value is not None:
            raise UnsupportedError(f"has the attribute {key}, which is not translated")
    results = function(builder, *inputs, **settings)
    return [results] if isinstance(results, str) else results


def sizes_of(setting: Sizes | int, rank: int = 1, default: int = 0) -> list[int]:
    """A setting for each axis, which may be left empty."""
    sizes = [setting] if isinstance(setting, int) else list(setting)
    return sizes or [default] * rank
