"""Checks a batch of two, where the samples run one at a time and the candidate's batch size is free."""

from collections.abc import Collection, Sequence

import numpy as np

from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.samples.generated import altered
from nbconvert_kit.samples.stacks import Batch
from nbconvert_kit.verify.pairing import Pairing


def has_freed_batch(pairing: Pairing) -> bool:
    shapes = [(link.reference.shape, link.candidate.shape) for link in pairing.inputs]
    sizes = [(old[0], new[0]) for old, new in shapes if old and new]
    return bool(sizes) and all(old == 1 and not isinstance(new, int) for old, new in sizes)


def freed_inputs(pairing: Pairing) -> list[str]:
    """The candidate's inputs whose batch size a conversion has freed."""
    if not pairing.is_conversion or not has_freed_batch(pairing):
        return []
    return [link.candidate.name for link in pairing.inputs]


def stacked_inputs(pairing: Pairing, sample: Feeds) -> list[str]:
    """The candidate's inputs for which the user gave a stack, of which this sample is one row."""
    if not isinstance(sample, Batch) or sample.rows > 1:
        return []
    shapes = {name: value.shape for name, value in sample.items()}
    doubled = {name: (2, *shapes[name][1:]) for name in sample.free_inputs}
    links = [link for link in pairing.inputs if link.reference.name in doubled]
    is_free = not any(isinstance((link.candidate.shape or [None])[0], int) for link in links)
    return [link.candidate.name for link in links] if is_free and pairing.accepts(shapes | doubled) else []


def in_batches_of_two(feeds: Feeds, batched: Collection[str]) -> list[Feeds]:
    """The sample as the first and as the second of two; nothing if no input is `batched`."""
    if not batched:
        return []
    first, second = dict(feeds), dict(feeds)
    for name in batched:
        if feeds[name].ndim:
            other = altered(feeds[name], 0.5)
            first[name] = np.concatenate([feeds[name], other])
            second[name] = np.concatenate([other, feeds[name]])
    return [first, second]


def own_rows(calls: Sequence[Results]) -> list[Results]:
    """From the results of `in_batches_of_two`, the part that belongs to the sample."""
    rows = (slice(None, -1), slice(1, None))
    own = []
    for results, row in zip(calls, rows, strict=True):
        own.append({name: value[row] if value.ndim else value for name, value in results.items()})
    return own
