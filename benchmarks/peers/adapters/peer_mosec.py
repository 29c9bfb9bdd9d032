"""mosec: the Rust front and one Python stage that takes and returns raw bytes."""

import sys

import common
import mosec


class Infer(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.runner = common.session()

    def deserialize(self, data):
        return data

    serialize = deserialize

    def forward(self, data):
        return common.answer(self.runner, data) if common.BATCH else common.answer(self.runner, [data])[0]


if __name__ == "__main__":
    sys.argv += ["--address", common.HOST, "--port", str(common.HTTP), "--timeout", "30000", "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(
        Infer, max_batch_size=common.MAX_BATCH if common.BATCH else 1, max_wait_time=1, route=common.ROUTE
    )
    server.run()
