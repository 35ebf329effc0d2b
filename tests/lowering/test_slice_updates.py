"""A scatter that writes a run of positions, as into a cache."""

import numpy as np
import pytest
from support.lowered import converted, normal, operators, parsed

LENGTH = 6


def cache_update(axis, steps, lowest):
    cache = [2, 3, 4, 5]
    cache[axis] = LENGTH
    update = [*cache[:axis], len(steps), *cache[axis + 1 :]]
    text = f"""update (float{cache} cache, float{update} new, int64[1] start) => (float{cache} result) {{
        clamped = Clip (start, lowest, highest)
        places = Add (clamped, steps)
        on_axis = Reshape (places, along)
        indices = Expand (on_axis, whole)
        result = ScatterElements <axis = {axis}> (cache, indices, new)
    }}"""
    along = [-1 if other == axis else 1 for other in range(4)]
    model = parsed(
        text, lowest=lowest, highest=LENGTH - 1 - max(steps), steps=steps, along=along, whole=update
    )
    arrays = {"cache": normal(*cache), "new": normal(*update, seed=1)}
    return model, [{**arrays, "start": np.array([start])} for start in (-1, 0, 2, LENGTH)]


@pytest.mark.parametrize("to", ["tflite", "coreml"])
@pytest.mark.parametrize(("axis", "count"), [(0, 2), (2, 1), (2, 3), (3, LENGTH)])
def test_is_one_update_at_any_start(to, axis, count):
    model, samples = cache_update(axis, list(range(count)), lowest=0)
    assert operators(model)["UpdateSlice"] == 1
    converted(model, *samples, to=to)


@pytest.mark.parametrize(("steps", "lowest"), [([0, 2], 0), ([1, 0], 0), ([0, 1], -1)])
def test_other_positions_stay_a_scatter(steps, lowest):
    model, samples = cache_update(2, steps, lowest)
    assert not operators(model)["UpdateSlice"]
    converted(model, *samples)
