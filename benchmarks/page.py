"""What an open /ui costs the server, on loopback. Linux only; it needs `chromium` on PATH.

    python -m benchmarks.page

The server's CPU time is read with no page and then with one, under the same steady requests.
"""

import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.browser import chromium
from tests.support.server import Server, adder, read_reply, row, write_files

SECONDS = 8
CASES = [(3, 0), (200, 10)]
"""How many models there are, and how many of them get a request in each second."""


def cpu_seconds(pid: int) -> float:
    """From the scheduler's own count, which is finer than the ticks in /proc/PID/stat."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def share_of_a_core(server: Server, busy: int) -> float:
    body = json.dumps({"inputs": [row(1)]})
    began, used = time.monotonic(), cpu_seconds(server.process.pid)
    with closing(server.connection()) as connection:
        for _ in range(SECONDS):
            for model in range(busy):
                connection.request("POST", f"/v2/models/{model}/infer", body)
                assert read_reply(connection).status == 200
            time.sleep(1)
    return (cpu_seconds(server.process.pid) - used) / (time.monotonic() - began)


def measure(models: int, busy: int, root: Path) -> None:
    write_files(root, {f"{number}.onnx": adder(number) for number in range(models)})
    with Server(root) as server, chromium() as browser:
        closed = share_of_a_core(server, busy)
        page = browser.new_page()
        page.goto(f"http://{server.addresses['http']}/ui")
        page.get_by_text(f"{models} of {models} ready").wait_for()
        opened = share_of_a_core(server, busy)
        polls = page.evaluate("performance.getEntriesByType('resource').filter(e => e.name.includes('/live')).length")
    print(
        f"{models} models, {busy} of them busy: {closed:.2%} of a core with no page, {opened:.2%} with one "
        f"that polled {polls} times, so it costs {opened - closed:.2%}"
    )


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            measure(*case, Path(folder))
