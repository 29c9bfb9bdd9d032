"""The C functions refuse arrays that do not fit each other, whatever the Python in front of them does."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweave.kernels import _native


def f(*shape):
    return np.ones(shape, np.float32)


IDS, OFFSETS = np.int64([1, 0, 1]), np.int64([0, 1, 3])
# One split on feature 1, and its two leaves.
FOREST = [
    np.int32([[0, 0, 1], [0, 2**31 - 1, 0], [0, 2**31 - 1, 0]]),
    np.int32([[0, 0]]),
    np.int32([[1, 0]]),
    np.uint32([1, 2]),
]
# Two rows of two steps, with two units that are projected to three outputs.
LSTM_FORMS = "h228 d38 i38 i38 d23 i33 h i7 b23 h22 b223"
LSTM = [np.ones([*map(int, form[1:])] or (3, 1 << 16), form[0]) for form in LSTM_FORMS.split()]
# For each function: sound arguments, the positions that it writes to, and (position, axis) of sizes that are free.
CALLS = {
    "gru": ([f(3, 6), OFFSETS, f(2, 4), f(2, 2), f(2, 2), f(3, 2), 1, 2, 0, 0, 0], [5], []),
    "viterbi": ([f(3, 2), OFFSETS, f(4, 2), IDS], [3], []),
    "non_max_suppression": ([f(3, 4), f(3), 0.5, 0.0, IDS], [4], [(4, 0)]),
    "combine_rows": ([f(3, 2), IDS, f(3, 2), 1], [0], [(0, 0)]),
    "sum_leaves": ([f(3, 2), *FOREST, np.ones((3, 1)), np.zeros((3, 1))], [6], [(2, 0), (4, 0)]),
    "lstm_steps": (LSTM, [8, 9, 10], []),
    "count_ids": ([IDS, np.int64([0, 0, 0])], [1], [(0, 0), (1, 0)]),
    "group_rows": ([IDS, np.ones((3, 4), "B"), OFFSETS, np.ones((3, 4), "B")], [2, 3], [(2, 0)]),
    "number_keys": ([IDS, IDS, IDS, np.zeros(12, np.uint32)], [1, 2, 3], []),
}


def sound(name):
    return [each.copy() if isinstance(each, np.ndarray) else each for each in CALLS[name][0]]


def wrong_forms(array, written, free_axes):
    yield from (np.zeros_like(array, np.float16), array[None], np.repeat(array, 2, -1)[..., ::2], None)
    yield from (np.delete(array, -1, axis) for axis in range(array.ndim) if axis not in free_axes)
    if array.itemsize > 1:
        yield np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    if written:
        yield np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def test_every_function_is_covered():
    # test_frames.py has the same checks for `resample_frame`, and tests/server/protocol has those that read requests.
    on_requests = {"pack_floats", "pack_numbers", "cut_infer_json", "cut_infer_message", "outline_json", "read_numbers"}
    assert {name for name in dir(_native) if name[0] != "_"} == {*CALLS, "resample_frame", *on_requests}


@given(st.lists(st.floats(-3.4e38, 3.4e38) | st.integers(-(2**100), 2**100)))
def test_floats_are_packed_as_struct_does(values):
    assert _native.pack_floats(values) == struct.pack(f"={len(values)}f", *values)


@pytest.mark.parametrize("odd", [True, None, "1", [1.0], np.float64(1), 3.5e38, -(10**39), 10**400, np.nan, np.inf])
def test_anything_but_a_finite_float32_is_left_to_python(odd):
    assert _native.pack_floats([1.0, odd]) is None
    assert _native.pack_floats((1.0,)) is None


@pytest.mark.parametrize("name", CALLS)
def test_each_wrong_array_is_refused(name):
    function, (arguments, written, free) = getattr(_native, name), CALLS[name]
    function(*sound(name))
    for at, array in enumerate(arguments):
        if isinstance(array, np.ndarray):
            for wrong in wrong_forms(array, at in written, [axis for position, axis in free if position == at]):
                with pytest.raises((ValueError, TypeError)):
                    function(*sound(name)[:at], wrong, *sound(name)[at + 1 :])


@pytest.mark.parametrize("offsets", [[1, 1, 3], [0, 4, 3], [0, -1, 3], [0, 1, 4]])
@pytest.mark.parametrize("name", ["gru", "viterbi"])
def test_offsets_that_leave_the_rows(name, offsets):
    with pytest.raises(ValueError, match="offsets"):
        getattr(_native, name)(sound(name)[0], np.int64(offsets), *sound(name)[2:])


@pytest.mark.parametrize("wrong", [-1, 3, 2**62, -(2**63)])
@pytest.mark.parametrize(("name", "at"), [("combine_rows", 1), ("count_ids", 0), ("group_rows", 0)])
def test_work_stops_at_an_id_out_of_range(name, at, wrong):
    arguments = sound(name)
    arguments[at][1] = wrong
    assert getattr(_native, name)(*arguments) == 1


@pytest.mark.parametrize("combiner", [-1, 7])
def test_an_unknown_combiner(combiner):
    with pytest.raises(ValueError, match="combiner"):
        _native.combine_rows(*sound("combine_rows")[:3], combiner)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    ("table", "row"),
    [(1, [1, 0, 1]), (1, [0, 0, 2]), (1, [0, 0, -1]), (1, [~1, 0, 1]), (1, [~0, 1, 1]), (1, [~0, -1, 1])]
    + [(table, row) for table in (2, 3) for row in ([3, 0], [-1, 0])]
    + [(2, [0, 1]), (2, [0, -1])],
)
def test_an_index_outside_a_forest_is_refused(table, row, rows):
    arguments = [f(rows, 2), *sound("sum_leaves")[1:-1], np.zeros((rows, 1))]
    arguments[table][0] = row
    with pytest.raises(ValueError, match="out of range"):
        _native.sum_leaves(*arguments)
