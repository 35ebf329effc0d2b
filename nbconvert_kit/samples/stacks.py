"""Takes a stack of samples apart into the calls that a model takes, and remembers how many each holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from nbconvert_kit.core.specs import Array, Feeds, TensorSpec

MOST_CALLS = 500
"""Where the batch size is free, rows run one at a time until that would take more calls than this."""


class Batch(dict[str, Array]):
    """The feeds of one call, which holds `rows` of the user's samples."""

    def __init__(self, feeds: Feeds, rows: int, size: int, free_inputs: Sequence[str] = ()) -> None:
        super().__init__(feeds)
        self.rows = rows
        self.size = size
        """More than `rows` where a fixed batch size had to be filled up with repeats."""
        self.free_inputs = free_inputs
        """Those that were taken apart although they would have taken more rows."""


def with_values(sample: Feeds, feeds: Feeds) -> Feeds:
    """Other feeds for the same rows."""
    if isinstance(sample, Batch):
        return Batch(feeds, sample.rows, sample.size, sample.free_inputs)
    return feeds


def count_samples(calls: Iterable[Feeds]) -> int:
    return sum(call.rows if isinstance(call, Batch) else 1 for call in calls)


def without_filling(sample: Feeds, value: Array) -> Array:
    """An input or a result, without the rows that only fill its batch up."""
    if isinstance(sample, Batch) and value.shape[:1] == (sample.size,):
        return value[: sample.rows]
    return value


def each_row(sample: Feeds, first: Array, second: Array) -> Iterator[tuple[Feeds, Array, Array]]:
    """Each of the user's samples in a call, with its part of two results."""
    if not isinstance(sample, Batch):
        yield sample, first, second
        return

    def part(value: Array, row: int) -> Array:
        return value[row : row + 1] if value.shape[:1] == (sample.size,) else value

    for row in range(sample.rows):
        feeds = {name: part(value, row) for name, value in sample.items()}
        yield feeds, part(first, row), part(second, row)


class Stacking:
    """Tells which arrays are stacks of samples, for one pass over the user's."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        are_rows_independent: Callable[[Feeds, Sequence[Feeds]], bool],
    ) -> None:
        """The test gets two rows as one call, and each as a call of its own."""
        self._free_inputs = [spec.name for spec in inputs if _has_free_first_size(spec)]
        first_sizes = {spec.shape[0] for spec in (*inputs, *outputs) if spec.shape}
        has_rows = all(len(spec.shape or ()) > 1 for spec in inputs)
        self._fixed_batch = first_sizes.pop() if has_rows and len(first_sizes) == 1 else None
        self._test = are_rows_independent
        self._is_batch: bool | None = None
        self._calls = 0

    def calls(self, feeds: Feeds, *, is_listed: bool) -> Iterator[Feeds]:
        """`feeds` fit the model as they are. In a list, an item of a model's fixed shape is one sample."""
        if isinstance(feeds, Batch):
            yield feeds
        elif isinstance(self._fixed_batch, int) and self._fixed_batch > 1 and not is_listed:
            yield Batch(feeds, self._fixed_batch, self._fixed_batch)
        elif stacks := self._stacks(feeds):
            yield from self._taken_apart(feeds, stacks)
        else:
            yield feeds

    def _stacks(self, feeds: Feeds) -> list[str]:
        stacks = [name for name in self._free_inputs if feeds[name].shape[:1] > (1,)]
        if len({len(feeds[name]) for name in stacks}) != 1:
            return []
        if self._is_batch is None:
            alone = [_rows(feeds, stacks, [0]), _rows(feeds, stacks, [-1])]
            self._is_batch = self._test(_rows(feeds, stacks, [0, -1]), alone)
        return stacks if self._is_batch else []

    def _taken_apart(self, feeds: Feeds, stacks: Sequence[str]) -> Iterator[Batch]:
        count = len(feeds[stacks[0]])
        step = math.ceil(count / max(MOST_CALLS - self._calls, 1))
        for start in range(0, count, step):
            rows = min(step, count - start)
            self._calls += 1
            yield Batch(_rows(feeds, stacks, slice(start, start + step)), rows, rows, stacks)


def _has_free_first_size(spec: TensorSpec) -> bool:
    return spec.shape is None or (bool(spec.shape) and not isinstance(spec.shape[0], int))


def _rows(feeds: Feeds, stacks: Sequence[str], rows: slice | list[int]) -> Feeds:
    return {name: value[rows] if name in stacks else value for name, value in feeds.items()}
