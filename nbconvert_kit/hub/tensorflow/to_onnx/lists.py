"""TensorLists and TensorArrays. Few runtimes have ONNX's sequences, so a list is mostly one tensor.

A TensorArray's operators take a handle first, which is ignored, and the list itself as their `flow`.
"""

from dataclasses import replace

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.tensorflow.analysis.facts import Dim, Fact
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import (
    Blank,
    Collecting,
    Entry,
    Ragged,
    Result,
    Tensor,
    kernel,
)

JOINING = frozenset({"TensorListConcat", "TensorListConcatV2", "TensorArrayConcatV3"})
"""These allow items of different sizes."""


def stacked(builder: Emitter, items: Tensor, like: Fact | None = None) -> str:
    """The list as one tensor. `like` is what a blank one is going to be."""
    if items.form is None:
        return items.name
    if not isinstance(items.form, Blank):
        return builder.add("ConcatFromSequence", items.name, axis=0, new_axis=1)
    if items.form.grows:
        raise UnsupportedError(
            "uses a list that grows otherwise than by one item in each iteration of a loop"
        )
    item_shape = replace(items, fact=like or items.fact).shape[1:]
    # A size that can't be read yet starts as 1, and the first item widens it.
    sizes = [size if builder.knows(size) else 1 for size in item_shape]
    return builder.filled([items.form.length, *sizes], 0, items.dtype)


def _blank(builder: Emitter, length: Entry, *, grows: bool = False) -> Tensor:
    return Tensor(builder.results[-1], "", form=Blank(length, grows))


@kernel("TensorListReserve")
def reserve(builder: Emitter, item_shape: Tensor, length: Tensor) -> Tensor:
    return _blank(builder, builder.entries(length)[0])


@kernel("TensorArrayV3")
def tensor_array(builder: Emitter, length: Tensor, *, dynamic_size: bool = False) -> list[Result]:
    return ["", _blank(builder, builder.entries(length)[0], grows=dynamic_size)]


def _is_every_index(builder: Emitter, indices: Tensor, length: Dim) -> bool:
    """Whether the indices, the operator's second input, are 0, 1, 2 and so on through the whole list."""
    if indices.fact.is_constant:
        return isinstance(length, int) and np.array_equal(indices.value, np.arange(length))
    return indices.shape == (length,) and builder.place.is_counting(1)


@kernel("TensorListGather")
def gather(builder: Emitter, items: Tensor, indices: Tensor, *_: Tensor) -> str:
    whole = stacked(builder, items)
    if _is_every_index(builder, indices, items.shape[0]):
        return whole
    return builder.add("Gather", whole, indices)


@kernel("TensorListGetItem")
def get_item(builder: Emitter, items: Tensor, index: Tensor, *_: Tensor) -> str:
    return builder.add("Gather", stacked(builder, items), index)


@kernel("TensorArrayScatterV3")
def scatter(builder: Emitter, handle: Tensor, indices: Tensor, values: Tensor, flow: Tensor) -> str:
    has_room_for_just_them = isinstance(flow.form, Blank) and flow.form.length in (0, values.shape[0])
    if has_room_for_just_them and _is_every_index(builder, indices, values.shape[0]):
        return builder.operand(values)
    places = builder.add("Unsqueeze", builder.cast(indices, np.int64), [1])
    return builder.add("ScatterND", stacked(builder, flow, builder.results[0]), places, values)


@kernel("TensorListPushBack")
def push_back(builder: Emitter, items: Tensor, item: Tensor) -> Tensor:
    if not isinstance(items.form, Collecting):
        raise UnsupportedError("adds to a list otherwise than once in each iteration of a loop")
    items.form.items.append(item)
    return items


@kernel("TensorListSetItem")
def set_item(
    builder: Emitter,
    items: Tensor,
    index: Tensor,
    item: Tensor,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Result:
    if isinstance(items.form, Collecting):
        return push_back(builder, items, item)
    if resize_if_index_out_of_bounds:
        raise UnsupportedError("grows a list otherwise than by one item in each iteration of a loop")
    row = builder.add("Unsqueeze", item, [0])
    if builder.result.shape[0] == 1:
        return row
    whole = stacked(builder, items, builder.results[0])
    fits_old_items = isinstance(items.form, Blank) or items.shape[1:] == item.shape
    if builder.result.shape[1:] != item.shape or not fits_old_items:
        whole = builder.add("Expand", whole, builder.shape_of(row))
    place = builder.add("Reshape", builder.cast(index, np.int64), [1, 1])
    return builder.add("ScatterND", whole, place, row)


@kernel("TensorListConcat TensorListConcatV2")
def join(builder: Emitter, items: Tensor, *_: Tensor) -> str:
    if builder.place.is_read(1):
        raise UnsupportedError("has the lengths of its items read by other nodes")
    if isinstance(items.form, Ragged):
        return builder.add("ConcatFromSequence", items.name, axis=0)
    whole = stacked(builder, items)
    return builder.reshape(whole, -1, builder.add("Shape", whole, start=2))


@kernel("TensorListLength TensorArraySizeV3")
def length(builder: Emitter, *operands: Tensor) -> Operand:
    items = operands[-1]
    if isinstance(items.form, Blank):
        count = builder.operand(builder.scalar(items.form.length))
    elif items.form is None:
        count = builder.add("Gather", builder.shape_of(items.name), 0)
    else:
        count = builder.add("SequenceLength", items.name)
    return builder.cast(count, np.int32)


kernel("EmptyTensorList")(lambda builder, *_: _blank(builder, 0, grows=True))
kernel("TensorListFromTensor")(lambda builder, x, item_shape: builder.operand(x))
kernel("TensorListStack")(lambda builder, items, item_shape: stacked(builder, items))
kernel("TensorArrayReadV3")(lambda builder, handle, index, flow: get_item(builder, flow, index))
kernel("TensorArrayGatherV3")(lambda builder, handle, indices, flow: gather(builder, flow, indices))
kernel("TensorArrayWriteV3")(lambda builder, handle, index, item, flow: set_item(builder, flow, index, item))
kernel("TensorArrayConcatV3")(lambda builder, handle, flow: join(builder, flow))
