"""SameDiff's LSTM layer. Its weights stack the input, forget, cell and output gates along their last axis."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opweave.builder.op import cast, multi_op, op
from opweave.dialects.nd4j.arguments import Args, nd4j
from opweave.families import arithmetic, recurrent, shapes, sizes
from opweave.families.recurrent import Activation, Gate, Lstm
from opweave.graph.ir import Value

# By code: how many of the targs it takes, and the function.
_ACTIVATIONS: list[tuple[int, Callable[..., Value]]] = [
    (0, op.Tanh),
    (0, op.Relu),
    (0, op.Sigmoid),
    (2, lambda alpha, beta, x: x * alpha + beta),
    (1, lambda alpha, x: op.LeakyRelu(x, alpha=alpha)),
    (1, lambda alpha, x: op.Where(op.Greater(x, alpha), x, 0)),
    (2, lambda alpha, beta, x: op.Tanh(x * beta) * alpha),
    (0, lambda x: op.Clip(x * 0.2 + 0.5, 0, 1)),
    (1, lambda alpha, x: op.Elu(x, alpha=alpha)),
    (0, op.Softsign),
    (0, arithmetic.softplus),
]
_USUAL_ACTIVATIONS = [2, 0, 0]
_FORWARD, _BACKWARD, _SUMMED, _JOINED, _STACKED = range(5)
# By data format, the orders that lead to [steps, batch, features] and back.
_LAYOUTS = [([0, 1, 2], [0, 1, 2]), ([1, 0, 2], [1, 0, 2]), ([2, 0, 1], [1, 2, 0]), ([0, 1, 2], [0, 1, 2, 3])]


def _activation(code: int, settings: Iterator[float]) -> Activation:
    if not 0 <= code < len(_ACTIVATIONS):
        raise ValueError(f"it has the unknown activation {code}")
    count, function = _ACTIVATIONS[code]
    return partial(function, *[next(settings) for _ in range(count)])


def _parts(x: Value | None, count: int) -> list[Value | None]:
    return [*multi_op(count).Split(x, axis=-1, num_outputs=count)] if x else [None] * count


def _one_way(x: Value, given: list[Value | None], active: Value | None, backward: bool, args: Args) -> list[Value]:
    """`active` is [steps, batch, 1]. An idle step gives zeros, and leaves the state as it is."""
    weights, feedback, bias, hidden, cell, peepholes = given
    assert weights and feedback
    zeros = args.constant(np.zeros((1, feedback.size(0))), x.dtype)
    state, clip, peeps = [hidden or zeros, cell or zeros], args.real(0, 0), _parts(peepholes, 3)
    if active is None and args.integers(5)[2:] == _USUAL_ACTIVATIONS:
        columns = zip(
            _parts(weights, 4), _parts(feedback, 4), _parts(bias, 4), [*peeps[:2], None, peeps[2]], strict=True
        )
        into, forget, new, out = (Gate(op.Transpose(w), op.Transpose(r), b, p) for w, r, b, p in columns)
        return recurrent.lstm(x, Lstm(into, forget, new, out, cell_clip=clip), state[0], state[1], backward)
    settings = (args.real(index) for index in range(1, 7))
    gate, candidate, output = [_activation(code, settings) for code in args.integers(5)[2:]]

    def step(item: Value, h: Value, c: Value) -> list[Value]:
        item, busy = multi_op(2).Split(item, [feedback.size(1), 1], axis=1)
        into, forget, new, out = multi_op(4).Split(item + op.MatMul(h, feedback), axis=1, num_outputs=4)
        into, forget = (gate(z + peep * c if peep else z) for z, peep in zip((into, forget), peeps, strict=False))
        next_c = forget * c + into * candidate(new)
        next_c = op.Clip(next_c, -clip, clip) if clip else next_c
        next_h = gate(out + peeps[2] * next_c if peeps[2] else out) * output(next_c)
        return [op.Where(cast(busy, bool), after, before) for after, before in ((next_h, h), (next_c, c))]

    items = op.MatMul(x, weights) + bias if bias else op.MatMul(x, weights)
    active = sizes.expand(active or args.constant(True), [*sizes.extents(x)[:2], 1])
    y, *last = recurrent.over_steps(op.Concat(items, cast(active, x.dtype), axis=2), state, step, backward)
    # A sequence without a step ends on zeros, not on its initial state.
    started = op.ReduceMax(active, [0], keepdims=0)
    return [op.Where(active, y, 0), *(op.Where(started, value, 0) for value in last)]


@nd4j.lowering
def lstmLayer(x: Value, weights: Value, feedback: Value, *others: Value, args: Args) -> list[Value]:
    layout, direction = args.integers(2)
    present = [args.flag(index) for index in range(5)]
    if sum(present) != len(others):
        raise TypeError(f"its bargs promise {3 + sum(present)} inputs, and it has {3 + len(others)}")
    if not 0 <= layout <= 3 or not 0 <= direction <= _STACKED or (layout == 3) != (direction == _STACKED):
        raise ValueError(f"it has the data format {layout} with the direction {direction}")
    optional = iter(others)
    bias, lengths, hidden, cell, peepholes = [next(optional) if there else None for there in present]
    given, x = [weights, feedback, bias, hidden, cell, peepholes], op.Transpose(x, perm=_LAYOUTS[layout][0])
    active = None
    if lengths:
        steps = op.Unsqueeze(sizes.count_to(x, sizes.extent(x, 0)), [1, 2])
        # Going only backwards, a short sequence is the last steps. Otherwise it is the first.
        steps = shapes.flip(steps, [0]) if direction == _BACKWARD else steps
        active = op.Less(steps, op.Unsqueeze(sizes.longs(lengths), [1]))
    if direction in (_FORWARD, _BACKWARD):
        y, *last = _one_way(x, given, active, direction == _BACKWARD, args)
    else:
        ways = [
            _one_way(x, [v and op.Gather(v, np.int64(way)) for v in given], active, bool(way), args) for way in (0, 1)
        ]
        (forth, back), *states = zip(*ways, strict=True)
        last = [shapes.stack(pair, 0) for pair in states]
        if direction == _STACKED:
            y = shapes.stack([forth, back], 1)
        else:
            y = forth + back if direction == _SUMMED else op.Concat(forth, back, axis=2)
    results = [op.Transpose(y, perm=_LAYOUTS[layout][1]), *last]
    return [result for index, result in enumerate(results, 5) if args.flag(index)]
