import numpy as np
import pytest

from nbconvert_kit.samples.pixels import with_pixels


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (2, 16, 16, 1), (16, 16, 3)])
def test_an_image_input_is_also_tried_on_raw_pixels(shape):
    sample = {"image": np.zeros(shape, np.float32), "ids": np.ones((1, 3, 4), np.int64)}
    _, extra = with_pixels([sample])
    assert extra["image"].shape == shape and extra["image"].max() > 250
    assert extra["ids"] is sample["ids"]


@pytest.mark.parametrize("shape", [(1, 80, 3000), (1, 1, 16000), (1, 16)])
def test_other_signals_are_not(shape):
    assert len(with_pixels([{"x": np.zeros(shape, np.float32)}])) == 1
