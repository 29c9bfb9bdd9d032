"""A request that needs no transport."""

import numpy as np

from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature, TensorInfo

SIGNATURE = Signature("m", "1", [TensorInfo("x", "FP32", (1,))], [TensorInfo("y", "FP32", (1,))], None)


class Asked(Request):
    def __init__(self, number):
        super().__init__(4)
        self.inputs, self.reply = {"x": np.float32([number])}, None

    def decode(self, signature):
        self.wanted = signature.all_outputs()

    def encode(self, signature, answers):
        return answers["y"].item()

    def send(self, reply):
        self.reply = reply

    def refuse(self, refusal):
        self.reply = str(refusal)
