"""The places that the server was pointed at, as they are now."""

import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path

from opweave_server.repository.sources import hub
from opweave_server.repository.sources.disk import ModelLocation, Place, discover
from opweave_server.repository.sources.stores import Mirror, is_remote


class Sources:
    def __init__(self, addresses: Sequence[str], scratch: Path) -> None:
        """Models on the hub are downloaded now. Object stores are copied under `scratch` at each scan."""
        self._mirrors: list[Mirror] = []
        self._places: list[tuple[str, Place]] = []
        self._scanning = threading.Lock()
        for index, (name, address) in enumerate(map(_split_name, addresses)):
            if address.startswith(hub.PREFIX):
                self._places.append((name, hub.download(address)))
            elif is_remote(address):
                scratch.mkdir(0o700, exist_ok=True)
                self._mirrors.append(Mirror(address, scratch / f"remote{index}"))
                self._places.append((name, self._mirrors[-1].folder))
            else:
                self._places.append((name, Path(address)))

    def scan(self) -> dict[str, ModelLocation]:
        with self._scanning:
            for mirror in self._mirrors:
                mirror.update()
            return discover(self._places)


def _split_name(address: str) -> tuple[str, str]:
    """`NAME=PATH`, unless that is itself a path, as `date=2024/model.onnx` may be."""
    named = re.fullmatch(r"([^/=]+)=(.+)", address)
    return (named[1], named[2]) if named and not os.path.lexists(address.partition("/")[0]) else ("", address)
