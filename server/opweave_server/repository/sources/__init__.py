"""Where models come from: folders on disk, the Hugging Face hub, and object stores."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from opweave_server.config.tf_serving import ListedModel
from opweave_server.repository.sources import hub
from opweave_server.repository.sources.disk import ModelLocation, Place, discover, model_folder
from opweave_server.repository.sources.stores import Mirror, is_remote


class Sources:
    """The paths and addresses that the server was given. Each scan lists the models that they hold now."""

    def __init__(
        self, addresses: Sequence[str], scratch: Path, listed: Callable[[], Sequence[ListedModel]] = tuple
    ) -> None:
        """The first scan downloads from the hub. Each scan copies object stores under `scratch`."""
        self._scratch, self._listed = scratch, listed
        self._mirrors: dict[str, Mirror] = {}
        self._scanning = threading.Lock()
        self._addresses = list(map(_split_name, addresses))
        self._download = cache(hub.download)

    @property
    def are_local(self) -> bool:
        addresses = [*(address for _, address in self._addresses), *(model.base_path for model in self._listed())]
        return not any(address.startswith(hub.PREFIX) or is_remote(address) for address in addresses)

    def scan(self) -> dict[str, ModelLocation]:
        with self._scanning:
            places: list[tuple[str, Place]] = [
                (name, self._download(at) if at.startswith(hub.PREFIX) else self._local(at))
                for name, at in self._addresses
            ]
            for model in self._listed():
                location = model_folder(self._local(model.base_path), model.name)
                places.append(("", replace(location, policy=model.policy, labels=model.labels)))
            return discover(places)

    def _local(self, address: str) -> Path:
        """The path itself, or an up-to-date copy of what is in an object store."""
        if not is_remote(address):
            return Path(address)
        if address not in self._mirrors:
            self._scratch.mkdir(0o700, exist_ok=True)
            self._mirrors[address] = Mirror(address, self._scratch / f"remote{len(self._mirrors)}")
        self._mirrors[address].update()
        return self._mirrors[address].folder


def _split_name(address: str) -> tuple[str, str]:
    """`NAME=PATH`, unless that is itself a path, as `date=2024/model.onnx` may be."""
    named = re.fullmatch(r"([^/=]+)=(.+)", address)
    return (named[1], named[2]) if named and not os.path.lexists(address.partition("/")[0]) else ("", address)
