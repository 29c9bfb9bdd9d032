"""How the time of Paddle's sequence ops grows with the tokens, and their C kernels beside the NumPy twins.

python -m benchmarks.sequences
"""

import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import opweave
from opweave.kernels.sequential import recurrent
from tests.support.models import floats
from tests.support.paddle_models import op, save

WIDTH, FEW, MANY = 48, 5_000, 50_000
WEIGHTS = {"w": floats(WIDTH // 3, WIDTH) / WIDTH, "moves": floats(WIDTH + 2, WIDTH)}
OPS = [
    op("sequence_pool", "X=x", "Out=y", pooltype="MAX"),
    op("sequence_softmax", "X=x", "Out=y"),
    op("sequence_reverse", "X=x", "Y=y"),
    op("sequence_concat", "X=x,x", "Out=y"),
    op("sequence_arithmetic", "X=x Y=x", "Out=y"),
    op("gru", "Input=x Weight=w", "Hidden=y"),
    op("crf_decoding", "Emission=x Transition=moves", "ViterbiPath=y"),
]


def seconds(call) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=5))


def main() -> None:
    print(f"{'ns for each token':20}{'in sequences of':>16}{FEW:>10}{MANY:>10}{'ratio':>8}")
    for described in OPS:
        with tempfile.TemporaryDirectory() as folder:
            saved = save(Path(folder), {"x": ("f4", [-1, WIDTH], 1)}, [described], ["y"], WEIGHTS)
            model = opweave.load(saved, threads=1)
        for length in 20, None:
            feeds = [{"x": floats(n, WIDTH), "x.lod": np.arange(0, n + 1, length or n)} for n in (FEW, MANY)]
            few, many = (seconds(partial(model.run, each)) / len(each["x"]) * 1e9 for each in feeds)
            print(f"{described['type']:20}{length or 'all':>16}{few:10.0f}{many:10.0f}{many / few:8.2f}")
    x, offsets, width = floats(200, WIDTH), np.array([0, 120, 200]), WIDTH // 3
    gru = x, offsets, floats(width, 2 * width), floats(width, width), floats(2, width), recurrent.GruForm(1, 2)
    for name, arguments in ("gru", gru), ("viterbi", (x, offsets, WEIGHTS["moves"])):
        ours, twin = (seconds(partial(getattr(recurrent, f"{name}_in_{way}"), *arguments)) for way in ("c", "numpy"))
        print(f"{name}, 200 tokens in 2 sequences: NumPy / C = {twin / ours:.1f}")


if __name__ == "__main__":
    main()
