"""The quantised LSTM in C beside its NumPy twin, on one thread.

python -m benchmarks.integer_lstm
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path
from unittest.mock import patch

import opweave
from opweave.kernels.sequential import integer_lstm
from tests.support.tflite_variants import quantized_lstm


def main() -> None:
    print(f"{'units':>6}{'C, µs a step':>14}{'NumPy / C':>11}")
    for units in 16, 64, 256:
        content, feeds = quantized_lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", (1, 200, units), units).build()
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "model.tflite")).write_bytes(content)
            run = partial(opweave.load(file, threads=1).run, feeds)
        ours = min(timeit.repeat(run, number=1, repeat=7))
        with patch.object(integer_lstm, "HAS_C", False):
            twin = min(timeit.repeat(run, number=1, repeat=3))
        print(f"{units:6}{ours / 200 * 1e6:14.1f}{twin / ours:11.1f}")


if __name__ == "__main__":
    main()
