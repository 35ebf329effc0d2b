import pytest
from support.onnx_text import normal, parsed

import nbconvert_kit as nk


def dense(batch, last_step="Identity (m)"):
    text = f"g (float[{batch}, 16] x) => (float[{batch}, 4] y) {{ m = MatMul (x, w)  y = {last_step} }}"
    return nk.load(parsed(text, w=normal(16, 4)))


@pytest.mark.parametrize("batch", [1, 8, "n"])
def test_a_stack_is_its_rows_whatever_the_batch_size(batch):
    model, rows = dense(batch), normal(21, 16)
    for samples in (rows, lambda: (rows[:8], rows[8:16], rows[16:])):
        small = model.convert("onnx", precision="int8", samples=samples)
        assert " of 21 samples" in small.comparison.reason
        assert "Calibrated on 21 samples." in small.history[-1].notes
    truth = (rows @ normal(16, 4)).argmax(1)
    assert nk.compare(model, small, rows, truth=truth).scores.reference == 1


def test_a_quantized_input_takes_real_numbers():
    rows = normal(8, 16)
    small = dense(1).convert("tflite", io="int8", samples=rows)
    assert nk.compare(small, small, rows, truth=(rows @ normal(16, 4)).argmax(1)).scores.reference == 1


def test_very_many_rows_share_calls_and_all_count():
    model = dense("n")
    assert nk.compare(model, model, normal(20_001, 16)).samples == 20_001


def test_rows_that_depend_on_each_other_are_one_sample():
    model = dense("time", "Softmax <axis = 0> (m)")
    assert nk.compare(model, model, normal(21, 16)).samples == 1


def test_a_fault_that_shows_only_in_a_batch_is_still_found():
    mixing = """g (float[n, 16] x) => (float[n, 4] y) {
        m = MatMul (x, w)  most = ReduceMax <axes = [0]> (m)  y = Max (m, most) }"""
    faulty = nk.load(parsed(mixing, w=normal(16, 4)))
    comparison = nk.compare(dense("n"), faulty, normal(6, 16))
    assert comparison.verdict == "differs" and "batch size of 2" in comparison.reason
