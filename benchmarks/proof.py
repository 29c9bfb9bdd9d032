"""The CPU time of the proof for rows and for padding, on ONNX files. With none given, on MiniLM.

python -m benchmarks.proof [FILE.onnx ...]
"""

import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from opweave.analysis.dtypes import infer_dtypes
from opweave.analysis.proof import prove
from opweave.formats import Selection, onnx_file


def main() -> None:
    for file in sys.argv[1:] or [hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")]:
        model, times = onnx_file.read(Path(file), Selection()), []
        infer_dtypes(model.graph)
        for _ in range(5):
            began = time.process_time()
            proof = prove(model.graph, model.opsets[""])
            times.append((time.process_time() - began) * 1e3)
        outcome = proof.stop.reason if proof.stop else "padded" if proof.padding else "independent"
        print(
            f"{file}: {len(model.graph.nodes)} nodes, {times[0]:.0f} ms at first, {min(times):.0f} at best; {outcome}"
        )


if __name__ == "__main__":
    main()
