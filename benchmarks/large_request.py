"""How long short queries take while MiniLM, on one thread, works through a request of 2,048 texts.

python -m benchmarks.large_request [TEXTS]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server

REPOSITORY, NAME = "sentence-transformers/all-MiniLM-L6-v2", "all-MiniLM-L6-v2"
WORDS = ["the", "ferry", "leaves", "a", "quiet", "harbour", "early", "in", "winter", "with", "heavy", "copper"]


def seconds_to_embed(server: Server, texts: list[str]) -> float:
    began = time.perf_counter()
    reply = server.post("/v1/embeddings", {"model": NAME, "input": texts, "encoding_format": "base64"})
    assert reply.status == 200, reply.body
    return time.perf_counter() - began


def main() -> None:
    generator, count = random.Random(0), int(sys.argv[1]) if len(sys.argv) > 1 else 2048
    documents = [" ".join(generator.choices(WORDS, k=generator.randint(10, 110))) for _ in range(count)]
    query = ["when does the ferry leave"]
    with Server(f"hf://{REPOSITORY}", "--threads", "1") as server, ThreadPoolExecutor(1) as pool:
        alone, beside = [seconds_to_embed(server, query) for _ in range(50)], []
        runs = server.statistics(NAME)["execution_count"]
        large = pool.submit(seconds_to_embed, server, documents)
        while not large.done():
            beside.append(seconds_to_embed(server, query))
            time.sleep(generator.uniform(0, 0.2))
        runs = server.statistics(NAME)["execution_count"] - runs
    print(f"The large request: {large.result():.1f} s, {runs} batches, {large.result() / runs * 1e3:.0f} ms for each")
    for name, seconds in ("alone", alone), ("beside it", beside):
        print(f"A query {name}: median {statistics.median(seconds) * 1e3:.1f} ms, longest {max(seconds) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
