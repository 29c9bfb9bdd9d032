"""Saves one small model in each form that opweave refuses. The tests run it with the Python of `make tools`.

It prints "ready", reads the export commands as a JSON list, and runs them. Importing the frameworks takes most of the
time, which is why one process does both.
"""

import json
import sys
from pathlib import Path

import joblib
import keras
import numpy as np
import skops.io
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
rows, pictures = rng.normal(size=(30, 4)).astype("f"), rng.normal(size=(3, 3, 224, 224)).astype("f")


def place(name, x, y):
    (folder / name).mkdir()
    np.savez(folder / f"{name}.npz", x=x, y=y)
    return str(folder / name / name)


def keras_model():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, activation="tanh")])


def torch_model():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8, 112), torch.nn.Flatten(), torch.nn.Linear(8, 2)).eval()


dense = keras_model()
dense.save(place("dense.keras", rows, dense(rows)))
dense.save(place("dense.h5", rows, dense(rows)))
dense.save_weights(place("dense.weights.h5", rows, dense(rows)))

net, x = torch_model(), torch.from_numpy(pictures)
y = net(x).detach()
torch.jit.script(net).save(place("scripted.pt", x, y))
torch.jit.trace(net, x[:1]).save(place("traced.pth", x, y))
torch.save(net.state_dict(), place("weights.pt", x, y))
torch.export.save(torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]), place("net.pt2", x, y))

classifier = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, rows[:, 0] > 0)
joblib.dump(classifier, place("classifier.joblib", rows, classifier.predict_proba(rows)), compress=3)
regressor = RandomForestRegressor(2, random_state=0).fit(rows, rows[:, 0])
joblib.dump(regressor, place("regressor.bin", rows, regressor.predict(rows)[:, None]))
skops.io.dump(regressor, place("regressor.skops", rows, regressor.predict(rows)[:, None]))

print("ready", flush=True)
sys.stdout = sys.stderr
for command in json.load(sys.stdin):
    exec(command, {"build_model": torch_model if "torch" in command else keras_model})
