import numpy as np
import pytest
from support.lowered import converted, normal, operators, parsed

BRANCHES = """g (float[n,4] x) => (float[?,4] y) <float zero = {0}> {
    total = ReduceSum <keepdims = 0> (x)  positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[?,4] p) { p = MatMul(x, w) },
        else_branch = b () => (float[?,4] q) { q = Concat <axis = 0> (x, x) }
    >
}"""


def test_a_branch_on_the_data_survives():
    model = parsed(BRANCHES, w=normal(4, 4))
    result = converted(model, {"x": np.abs(normal(2, 4))}, {"x": -np.abs(normal(3, 4))})
    assert result.summary().op_counts["IF"] == 1


def test_a_branch_on_a_fixed_size_is_taken_while_converting():
    model = parsed(
        """g (float[2,4] x) => (float[2,4] y) <int64 eight = {8}> {
            size = Size(x)  fits = Equal(size, eight)
            y = If(fits) <
                then_branch = a () => (float[2,4] p) { p = Tanh(x) },
                else_branch = b () => (float[2,4] q) { q = acme.Never(x) }
            >
        }"""
    )
    assert operators(model) == {"Tanh": 1}


def test_a_loop_that_ends_by_its_data_collects_every_step():
    model = parsed(
        """g (float[n] x) => (float[n] last, float[?,n] steps) <float limit = {100}, bool start = {1}> {
            last, steps = Loop(, start, x) <
                body = b (int64 i, bool on, float[n] v) => (bool again, float[n] next, float[n] seen) {
                    next = Add(v, v)  seen = Neg(v)
                    peak = ReduceMax <keepdims = 0> (next)  again = Less(peak, limit)
                }
            >
        }"""
    )
    result = converted(model, {"x": np.float32([1, 2])}, {"x": np.float32([30, -1, 4])})
    assert result.summary().op_counts["WHILE"] == 1


def test_a_counted_loop_may_run_no_times_and_may_grow_its_state():
    model = parsed(
        """g (float[2] x, int64 count) => (float[?] y) {
            y = Loop(count, , x) <
                body = b (int64 i, bool on, float[?] v) => (bool again, float[?] next) {
                    again = Identity(on)  f = Cast <to = 1> (i)  more = Mul(x, f)
                    next = Concat <axis = 0> (v, more)
                }
            >
        }"""
    )
    converted(model, *({"x": normal(2), "count": np.array(count)} for count in (3, 0, 1)))


@pytest.mark.parametrize("steps", [5, 50, "t"])
@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1"), ("RNN", 1, "")],
)
def test_recurrent_layers_at_fixed_and_free_lengths(op, gates, settings, steps):
    model = parsed(
        f"""g (float[{steps},b,3] x) => (float[?,2,?,4] y, float[2,?,4] h) {{
            y, h = {op} <hidden_size = 4, direction = "bidirectional"{settings}> (x, w, r, bias)
        }}""",
        w=normal(2, gates * 4, 3),
        r=normal(2, gates * 4, 4) * 0.3,
        bias=normal(2, gates * 8),
    )
    sizes = [(7, 2), (3, 1)] if steps == "t" else [(steps, 2), (steps, 1)]
    converted(model, *({"x": normal(*size, 3)} for size in sizes))
    assert ("While" in operators(model)) == (steps != 5)


def test_an_lstm_stops_at_each_sequences_own_length():
    model = parsed(
        """g (float[6,3,2] x, int32[3] lengths) => (float[6,2,3,4] y, float[2,3,4] h) {
            y, h = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, , lengths)
        }""",
        w=normal(2, 16, 2),
        r=normal(2, 16, 4),
    )
    converted(model, {"x": normal(6, 3, 2), "lengths": np.int32([6, 2, 4])})


def test_a_loop_over_what_is_found_may_take_no_step():
    model = parsed(
        """g (float[4] x) => (float[?,4] y) <float zero = {0}> {
            is_found = Greater(x, zero)  found = Compress(x, is_found)  count = Size(found)
            y = Loop(count, "") <
                body = b (int64 i, bool on) => (bool again, float[4] row) {
                    again = Identity(on)  factor = Gather(found, i)  row = Mul(x, factor)
                }
            >
        }"""
    )
    converted(model, {"x": np.float32([1, -2, 3, -4])}, {"x": np.float32([-1, -2, -3, -4])})


def test_a_sequence_built_in_a_loop():
    model = parsed(
        """g (float[2] x) => (float[40,2] y) <int64 count = {40}> {
            empty = SequenceEmpty()
            full = Loop(count, , empty) <
                body = b (int64 i, bool on, seq(float[2]) items) => (bool again, seq(float[2]) more) {
                    again = Identity(on)  f = Cast <to = 1> (i)  item = Mul(x, f)
                    more = SequenceInsert(items, item)
                }
            >
            y = ConcatFromSequence <axis = 0, new_axis = 1> (full)
        }"""
    )
    converted(model)
