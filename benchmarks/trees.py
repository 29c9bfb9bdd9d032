"""500 trees of depth 8 in opweave, beside the library that trained them, on one thread.

    python -m benchmarks.trees PYTHON

PYTHON is an interpreter that has xgboost and lightgbm. It trains the models, and times each library's quickest call.
"""

import json
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

ROWS = 1, 1000
rng = np.random.default_rng(0)
X = rng.normal(size=(11_000, 30)).astype(np.float32)
Y = np.sin(X[:, :10]).sum(axis=1) + X[:, 10] * X[:, 11] + rng.normal(size=len(X)) > 0
X[rng.random(X.shape) < 0.02] = np.nan


def measured(predict) -> list[tuple[float, list[float]]]:
    """For each size: the median seconds of a call, on other rows each time, and the first predictions."""
    results = []
    for rows in ROWS:
        batches = [X[start : start + rows] for start in range(0, 1000, 5 if rows == 1 else 50)]
        seconds = [timeit.timeit(partial(predict, batch), number=1) for batch in batches]
        results.append((float(np.median(seconds)), predict(X[:rows]).ravel().tolist()))
    return results


def in_the_libraries(folder: Path) -> None:
    import lightgbm
    import xgboost

    x, y, shared = X[1000:], Y[1000:], {"max_depth": 8, "learning_rate": 0.02, "nthread": 1}
    first = xgboost.train(shared | {"objective": "binary:logistic"}, xgboost.DMatrix(x, y), 500)
    leafy = {"objective": "binary", "num_leaves": 256, "min_data_in_leaf": 5, "verbose": -1}
    second = lightgbm.train(shared | leafy, lightgbm.Dataset(x, y), 500)
    first.save_model(folder / "xgboost.ubj")
    second.save_model(folder / "lightgbm.txt")
    calls = {"xgboost.ubj": first.inplace_predict, "lightgbm.txt": partial(second.predict, num_threads=1)}
    print(json.dumps({name: measured(call) for name, call in calls.items()}))


def main(python: str) -> None:
    import opweave

    with tempfile.TemporaryDirectory() as folder:
        theirs = json.loads(subprocess.check_output([python, "-m", "benchmarks.trees", "--train", folder]))
        print(f"{'model':14}{'rows':>6}{'opweave, ms':>13}{'library, ms':>13}{'ratio':>7}")
        for name, results in theirs.items():
            run = opweave.load(Path(folder, name), threads=1).run
            ours = measured(lambda rows, run=run: run({"features": rows})["prediction"])
            for rows, (seconds, answers), (their_seconds, expected) in zip(ROWS, ours, results, strict=True):
                np.testing.assert_allclose(answers, expected, atol=1e-5)
                print(
                    f"{name:14}{rows:6}{seconds * 1e3:13.3f}{their_seconds * 1e3:13.3f}{seconds / their_seconds:7.2f}"
                )


if __name__ == "__main__":
    in_the_libraries(Path(sys.argv[2])) if sys.argv[1] == "--train" else main(sys.argv[1])
