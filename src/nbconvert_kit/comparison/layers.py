"""Compares two models layer by layer."""

from collections.abc import Mapping

from nbconvert_kit.comparison.result import Comparison
from nbconvert_kit.core.artifact import Origin


def compare_layers(comparison: Comparison, origins: Mapping[str, Origin]) -> Comparison:
    return comparison
