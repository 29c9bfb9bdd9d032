"""Every form of a product of uint8 and int8, with operands whose pairs of products pass 16 bits.

Run as a module, it prints whether this CPU saturates and then each form that opweave gets wrong. It imports no `onnx`,
because it has to start under valgrind.
"""

import sys
from pathlib import Path

import numpy as np

import opweave
from opweave.runtime.saturation import signed_weights_saturate


def wrong_forms(folder):
    for file in sorted(folder.glob("*.onnx")):
        feeds = dict(np.load(file.with_suffix(".npz")))
        want = feeds.pop("y")
        if not np.allclose(opweave.load(file, threads=1).run(feeds)["y"], want, rtol=1e-4, atol=0):
            yield file.stem


if __name__ == "__main__":
    print(signed_weights_saturate(), *wrong_forms(Path(sys.argv[1])))
