"""State, Circle's own ops and wrong values, against plain NumPy."""

import numpy as np
import pytest

import opweave
from opweave.formats import Selection, tflite
from tests.support.models import assert_same, floats
from tests.support.tflite import Op, Subgraph, Tensor, const, save, type_code


@pytest.fixture
def run_op(tmp_path):
    """Runs one op whose arrays are fed."""

    def run(name, inputs, dtype=np.float32, **options):
        feeds = {f"x{i}": x for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}
        fed = {key: Tensor(x.dtype, x.shape, name=key) for key, x in feeds.items()}
        y = Tensor(dtype, name="y")
        op = Op(name, [fed.get(f"x{i}", x) for i, x in enumerate(inputs)], [y], options)
        return opweave.load(save(tmp_path / "m.circle", Subgraph(list(fed.values()), [y], [op]))).run(feeds)["y"]

    return run


def handle():
    made = Tensor("resource")
    return made, Op("VAR_HANDLE", [], [made], {"sharedName": "total"})


def adding(variable, amount):
    before, after = Tensor(), Tensor()
    read, write = Op("READ_VARIABLE", [variable], [before]), Op("ASSIGN_VARIABLE", [variable, after], [])
    return [read, Op("ADD", [before, amount], [after]), write]


def counting_model(file):
    """total = 100, then for i in range(n): total += 10 if i < 2 else 1. The loop is handed the variable."""
    variable, opening = handle()
    start = Subgraph([], [], [opening, Op("ASSIGN_VARIABLE", [variable, const(np.float32(100))], [])])
    branches = [Subgraph([], [], [opening, *adding(variable, const(np.float32(step)))]) for step in (10, 1)]
    i, n, later, flag = Tensor(np.int32), Tensor(np.int32, name="n"), Tensor(np.int32), Tensor(bool)
    condition = Subgraph([i, n, variable], [flag], [Op("LESS", [i, n], [flag])])
    choice = Op("IF", [flag], [], {"thenSubgraphIndex": 4, "elseSubgraphIndex": 5})
    steps = [Op("LESS", [i, const(2)], [flag]), choice, Op("ADD", [i, const(1)], [later])]
    body = Subgraph([i, n, variable], [later, n, variable], steps)
    returned, y = Tensor("resource"), Tensor(name="y")
    loop = Op("WHILE", [const(0), n, variable], [i, later, returned], {"condSubgraphIndex": 2, "bodySubgraphIndex": 3})
    once = Op("CALL_ONCE", [], [], {"initSubgraphIndex": 1})
    main = Subgraph([n], [y], [once, opening, loop, Op("READ_VARIABLE", [returned], [y])])
    return save(file, main, start, condition, body, *branches)


def test_a_variable_changes_inside_while_and_if_and_starts_anew_in_each_call(tmp_path):
    model = opweave.load(counting_model(tmp_path / "m.tflite"))
    assert [model.run({"n": n})["y"].item() for n in (5, 0, 1, 5)] == [123, 100, 110, 123]


def test_the_reader_gives_each_variable_as_state(tmp_path):
    source = tflite.read(counting_model(tmp_path / "m.tflite"), Selection())
    makers = {value: node.op for node in source.graph.nodes for value in node.results}
    assert [(s.name, makers[s.initial], makers[s.final]) for s in source.state] == [
        ("total", "ASSIGN_VARIABLE", "WHILE")
    ]


def test_two_layers_that_share_recurrent_state_see_each_others_steps(tmp_path):
    x, first, second = Tensor(shape=(1, 2), name="x"), Tensor(), Tensor(name="y")
    weights, back, state = floats(2, 2), floats(2, 2, seed=1), Tensor(shape=(1, 2), fields={"isVariable": True})
    operands = [x, const(weights), const(back), const(np.zeros(2, np.float32)), state]
    save(tmp_path / "m.tflite", Subgraph([x], [second], [Op("RNN", operands, [y]) for y in (first, second)]))
    step = floats(1, 2) @ weights.T
    assert_same(opweave.load(tmp_path).run({"x": floats(1, 2)})["y"], step + step @ back.T)


def test_a_table_takes_text_as_str_or_bytes(tmp_path):
    words, y, table = Tensor(object, (-1,), name="words"), Tensor(np.int64, name="y"), Tensor("resource")
    ops = [
        Op("HASHTABLE", [], [table], {"keyDtype": type_code(object), "valueDtype": type_code(np.int64)}),
        Op("HASHTABLE_IMPORT", [table, const(["é", "b"], object), const([7, 8], np.int64)], []),
        Op("HASHTABLE_FIND", [table, words, const(-1, np.int64)], [y]),
    ]
    model = opweave.load(save(tmp_path / "m.tflite", Subgraph([words], [y], ops)))
    assert_same(model.run({"words": np.array(["b", "é".encode(), b"\xff"], object)})["y"], np.int64([8, 7, -1]))


def test_instance_norm(run_op):
    x, gamma, beta = floats(2, 3, 4, 5), floats(5), floats(5, seed=1)
    want = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1) * gamma + beta
    got = run_op("INSTANCE_NORM", [x, const(gamma), const(beta)], epsilon=0.1, fusedActivationFunction=1)
    assert_same(got, np.maximum(want, 0))


def test_rms_norm(run_op):
    x, gamma = floats(2, 3, 4), floats(4)
    assert_same(run_op("RMS_NORM", [x, gamma], epsilon=0.1), x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gamma)


@pytest.mark.parametrize(("mode", "first", "second"), [(0, np.s_[:3], np.s_[3:]), (1, np.s_[::2], np.s_[1::2])])
def test_rope_turns_each_pair_by_its_angle(run_op, mode, first, second):
    x, angles, table = floats(1, 2, 3, 6), floats(3), np.empty((1, 1, 1, 6), np.float32)
    table[..., first] = table[..., second] = angles
    got = run_op("ROPE", [x, np.sin(table), np.cos(table)], mode=mode)
    want = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    assert_same(got[..., first], want.real)
    assert_same(got[..., second], want.imag)


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("rows", [1, 2])
def test_gru(run_op, sequences, rows):
    shapes = (5, rows, 3), (12, 3), (12,), (12, 4), (12,), (rows, 4)
    x, *operands = (floats(*shape, seed=seed) for seed, shape in enumerate(shapes))
    (weights, bias, back, back_bias, h), steps = operands, []
    for item in x:
        new, old = np.split(item @ weights.T + bias, 3, axis=1), np.split(h @ back.T + back_bias, 3, axis=1)
        update, reset = (1 / (1 + np.exp(-new[gate] - old[gate])) for gate in range(2))
        steps.append(h := update * h + (1 - update) * np.tanh(new[2] + reset * old[2]))
    got = run_op("GRU", [x, *map(const, operands)], returnSequences=sequences, timeMajor=rows > 1)
    assert_same(got, np.stack(steps if sequences else steps[-1:]), atol=1e-5)


def test_shuffled_weights_are_stored_sixteen_rows_at_a_time(run_op):
    x, weights = floats(2, 3), floats(32, 3)
    stored = np.float32([weights[top + row, column] for top in (0, 16) for column in range(3) for row in range(16)])
    assert_same(run_op("FULLY_CONNECTED", [x, const(stored.reshape(32, 3))], weightsFormat=127), x @ weights.T)


def test_unseeded_draws_differ(run_op):
    first, second = (run_op("RANDOM_STANDARD_NORMAL", [const([10_000])]) for _ in range(2))
    assert abs(first.mean()) < 0.1 and abs(first.std() - 1) < 0.1 and abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_the_lowest_integer_over_minus_one_wraps(run_op):
    assert_same(run_op("DIV", [np.int32([-(2**31), 7]), np.int32([-1, -2])], np.int32), np.int32([-(2**31), -3]))


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("GATHER", [floats(3), np.int32([-1])], {}, "an index is negative"),
        ("GATHER", [floats(3), np.int32([3])], {}, "out of data bounds"),
        ("SCATTER_ND", [np.int32([[0, 2]]), floats(1), const([2, 2])], {}, "an index is out of range"),
        ("SEGMENT_SUM", [floats(2), np.int32([1, 0])], {}, "not sorted"),
        ("UNSORTED_SEGMENT_SUM", [floats(1), np.int32([2]), const(2)], {}, "not below the number of segments"),
        ("FLOOR_MOD", [np.int32([1]), np.int32([0])], {}, "divided by zero"),
        ("SLICE", [floats(3), np.int32([2]), const([2])], {}, "past the end of axis 0"),
        ("STRIDED_SLICE", [floats(3), np.int32([3]), const([4]), const([1])], {"shrinkAxisMask": 1}, "outside axis 0"),
        ("PAD", [floats(3), np.int32([[-1, 0]])], {}, "a padding is negative"),
        ("RANDOM_UNIFORM", [np.int32([2**20, 2**20])], {}, "the limit is"),
    ],
)
def test_wrong_values_name_the_op_and_the_cause(run_op, name, inputs, options, message):
    with pytest.raises(opweave.InputError, match=f"tflite.{name} .node 'y'.*{message}"):
        run_op(name, inputs, **options)
