import numpy as np
import pytest
from support.onnx_text import parsed

import nbconvert_kit as nk

ROWS, DEPTH, BLOCK = 6, 64, 32


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_packed_weight_is_a_parameter(bits):
    sizes = f"bits = {bits}, block_size = {BLOCK}"
    text = f"""g (int64[1] ids) => (float[1, {ROWS}] y) {{
        rows = Reshape (table, shape)
        x = com.microsoft.GatherBlockQuantized <{sizes}> (rows, ids, scales)
        y = com.microsoft.MatMulNBits <{sizes}, K = {DEPTH}, N = {ROWS}> (x, weight, scales)
    }}"""
    packed = np.zeros((ROWS, DEPTH // BLOCK, BLOCK * bits // 8), np.uint8)
    scales = np.ones((ROWS, DEPTH // BLOCK), np.float32)
    model = nk.load(parsed(text, table=packed, weight=packed, scales=scales, shape=np.array([ROWS, -1])))
    assert model.summary().parameters == 2 * ROWS * DEPTH + scales.size
