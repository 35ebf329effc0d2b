"""`unfold` and `fold` for patches that tile the image, which the exporter would gather and scatter."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from nbconvert_kit.formats.torch.substitutes.pooling import PerAxis, per_axis
from nbconvert_kit.formats.torch.substitutes.table import replaces


def _grid(
    image: Sequence[int], kernel: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis
) -> tuple[int, int, int, int] | None:
    """The rows of patches, their height, the columns and their width. None unless they tile a fixed size."""
    sides = per_axis(kernel, 2)
    if any(type(size) is not int for size in (*image, *sides)):
        return None
    is_plain = per_axis(dilation, 2) == [1, 1] and per_axis(padding, 2) == [0, 0]
    are_adjacent = is_plain and per_axis(stride, 2) == sides
    if not are_adjacent or image[0] % sides[0] or image[1] % sides[1]:
        return None
    return image[0] // sides[0], sides[0], image[1] // sides[1], sides[1]


@replaces(functional.unfold)
def unfold(
    input: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor:
    grid = _grid(input.shape[-2:], kernel_size, dilation, padding, stride)
    if grid is None or input.dim() != 4:
        return NotImplemented
    patches = input.reshape(*input.shape[:2], *grid).permute(0, 1, 3, 5, 2, 4)
    return patches.flatten(4).flatten(1, 3)


@replaces(functional.fold)
def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    grid = _grid(per_axis(output_size, 2), kernel_size, dilation, padding, stride)
    if grid is None or input.dim() != 3:
        return NotImplemented
    rows, height, columns, width = grid
    patches = input.reshape(input.shape[0], -1, height, width, rows, columns)
    return patches.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
