"""MiniLM on one thread, through the server's queue and merger: what padding, packing and int8 give.

32 clients each keep one request of 8 to 64 tokens waiting. Ratios are of CPU time, against one plain onnxruntime call
for each request.

python -m benchmarks.text
"""

import itertools
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from opweave import Model, load
from opweave.batching.decision import decide
from opweave.batching.merging import Tensors
from opweave.runtime.session import Settings
from opweave_server.backends.engine.batching_check import CheckedModel, load_and_check
from opweave_server.config.pbtxt import read_spec
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.policy import DEFAULT_MAX_BATCH_SIZE, QueuePolicy
from opweave_server.scheduling.queue import Queue
from opweave_server.scheduling.scheduler import record_batch

REPOSITORY, OUTPUT = "Xenova/all-MiniLM-L6-v2", "last_hidden_state"
INT8 = 'parameters { key: "precision" value { string_value: "int8" } }'
CLIENTS, REQUESTS, ROUNDS = 32, 128, 5
LEARNING_ROUNDS = 8
PROSE = Path(__file__).parent.parent / "docs"


def sentences(tokenizer: Tokenizer) -> list[Tensors]:
    """Stretches of our own docs, in 32 lengths."""
    tokenizer.truncation = tokenizer.padding = None
    prose = " ".join(file.read_text() for file in sorted(PROSE.rglob("*.md")))
    first, *words, last = tokenizer.compile().encode(prose).ids
    lengths = np.random.default_rng(0).permutation(np.linspace(8, 64, CLIENTS).round().astype(int))
    texts = (np.int64([[first, *words[300 * n :][: length - 2], last]]) for n, length in enumerate(lengths))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in texts]


def checked(file: Path, config: str = "") -> CheckedModel:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.pbtxt").write_text(config)
        return load_and_check(read_spec(Path(folder)), file, Settings())


def unpacked(packed: CheckedModel, plain: Model) -> CheckedModel:
    candidate = replace(packed.candidate, run=plain.run_checked, lengths_input=None)
    return replace(packed, model=plain, candidate=candidate, decision=decide(candidate))


def under_load(served: CheckedModel, cost: Cost, texts: list[Tensors]) -> int:
    """Returns how many tokens it answered."""
    queue, merger, sending = Queue(QueuePolicy(), cost), served.decision.merger, itertools.cycle(texts)
    answered = tokens = 0
    while answered < REQUESTS:
        while queue.depth < CLIENTS:
            request = Request(0)
            request.inputs, request.decoded = next(sending), time.perf_counter()
            request.group, request.rows, request.length = merger.classify(request.inputs)
            queue.push(request)
        batch = queue.take(queue.oldest_group(None), DEFAULT_MAX_BATCH_SIZE, CLIENTS)
        began = time.process_time()
        merger.run(served.candidate.run, [request.inputs for request in batch], [OUTPUT])
        record_batch(cost, batch, time.process_time() - began)
        answered, tokens = answered + len(batch), tokens + sum(request.length for request in batch)
    return tokens


def one_by_one(model: Model, texts: list[Tensors]) -> int:
    return sum(model.run_checked(inputs, [OUTPUT])[OUTPUT].shape[1] for inputs in texts)


def least_seconds_per_token(jobs: dict[tuple[str, str], Callable[[], int]]) -> dict[tuple[str, str], float]:
    least = dict.fromkeys(jobs, math.inf)
    for _, (name, job) in itertools.product(range(ROUNDS), jobs.items()):
        began = time.thread_time()
        tokens = job()
        least[name] = min(least[name], (time.thread_time() - began) / tokens)
    return least


def least_cosine(model: Model, plain: Model, texts: list[Tensors]) -> float:
    """Of the sentences' embeddings, which are the means of their tokens."""
    got, want = (np.array([each.run(inputs)[OUTPUT][0].mean(0) for inputs in texts]) for each in (model, plain))
    return ((got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)).min()


def main() -> None:
    file = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    texts = sentences(Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")))
    plain, packed = load(file, threads=1), checked(file)
    variants = {"padded": unpacked(packed, plain), "packed": packed, "packed int8": checked(file, INT8)}
    jobs = {}
    for name, served in variants.items():
        cost = served.first_cost()
        for _ in range(LEARNING_ROUNDS):
            under_load(served, cost, texts)
        jobs[name, "lone"] = partial(one_by_one, served.model, texts)
        jobs[name, "load"] = partial(under_load, served, cost, texts)
    seconds = least_seconds_per_token(jobs)
    reference = seconds["padded", "lone"]
    print(f"onnxruntime takes {reference * 1e6:.0f} µs a token\n")
    print(f"{'':14}{'throughput':>12}{'lone time':>12}{'least cosine':>14}")
    for name, served in variants.items():
        throughput, lone = reference / seconds[name, "load"], seconds[name, "lone"] / reference
        print(f"{name:14}{throughput:12.2f}{lone:12.2f}{least_cosine(served.model, plain, texts):14.4f}")
    print("", *variants["packed int8"].model.report.notes, sep="\n")


if __name__ == "__main__":
    main()
