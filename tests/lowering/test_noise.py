import numpy as np
import pytest
from support.lowered import parsed

import nbconvert_kit as nk


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike <mean = 3.0, scale = 2.0> (x)", 3, 2),
        ("y = RandomUniformLike <low = -1.0, high = 5.0> (x)", 2, 3**0.5),
        ("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", 0, 2**0.5),
        ("y = Bernoulli(x)", 0.2, 0.4),
    ],
)
def test_noise_keeps_its_distribution(body, mean, deviation):
    source = nk.load(parsed(f"g (float[n] x) => (float[n] y) {{ {body} }}"))
    y = source.convert("tflite", check=False).run(np.full(200_000, 0.2, np.float32))["y"]
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.04)


def test_a_seed_is_refused():
    source = nk.load(parsed("g (float[4] x) => (float[4] y) { y = RandomNormalLike <seed = 1.0> (x) }"))
    with pytest.raises(nk.ModelError, match="RandomNormalLike has a seed"):
        source.convert("tflite")
