"""The places that the server was pointed at, as they are now."""

import threading
from collections.abc import Sequence
from pathlib import Path

from opweave_server.repository import hub
from opweave_server.repository.discovery import Found, discover
from opweave_server.repository.remote import Mirror, is_remote


class Sources:
    def __init__(self, addresses: Sequence[str], scratch: Path) -> None:
        """Models on the hub are downloaded now. Object stores are copied under `scratch` at each scan."""
        self._mirrors: list[Mirror] = []
        self._places: list[Path | Found] = []
        self._scanning = threading.Lock()
        for index, address in enumerate(addresses):
            if address.startswith(hub.PREFIX):
                self._places.append(hub.download(address))
            elif is_remote(address):
                scratch.mkdir(0o700, exist_ok=True)
                self._mirrors.append(Mirror(address, scratch / f"remote{index}"))
                self._places.append(self._mirrors[-1].folder)
            else:
                self._places.append(Path(address))

    def scan(self) -> dict[str, Found]:
        with self._scanning:
            for mirror in self._mirrors:
                mirror.update()
            return discover(self._places)
