"""A repository in an object store, kept as a local copy."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from opweave import ModelError
from opweave.errors import one_line

_EXTRAS = {"s3": "s3", "gs": "gcs"}
# Triton's way to name an S3 server of one's own: s3://[https://]HOST:PORT/BUCKET/PATH.
_OWN_SERVER = re.compile(r"s3://(https?://)?([^/]+:\d+)/(.+)")


def is_remote(address: str) -> bool:
    return "://" in address


class Mirror:
    def __init__(self, address: str, parent: Path) -> None:
        scheme, _, path = address.partition("://")
        if scheme not in _EXTRAS:
            raise ModelError(f"{address} is not a place that opweave reads: use a path, hf://, s3:// or gs://")
        options = {}
        if own := _OWN_SERVER.fullmatch(address):
            options["endpoint_url"], path = (own[1] or "http://") + own[2], own[3]
        try:
            import fsspec

            self._store = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        except ImportError:
            raise ModelError(f"{scheme}:// needs an extra: install opweave[{_EXTRAS[scheme]}]") from None
        self._address, self._root = address, PurePosixPath(path)
        # The last part of the path names the model, if this is one model's folder.
        self.folder = parent / self._root.name
        self._copied: dict[Path, Any] = {}

    def update(self) -> None:
        try:
            if not self._store.exists(str(self._root)):
                raise FileNotFoundError("there is nothing at this path, or the credentials do not allow listing it")
            self._copy_changes(self._store.find(str(self._root), detail=True))
        except Exception as error:
            raise ModelError(f"cannot read {self._address}: {one_line(error)}") from error

    def _copy_changes(self, listing: dict[str, dict[str, Any]]) -> None:
        present = {}
        for key, details in listing.items():
            relative = PurePosixPath(key).relative_to(self._root)
            if key.endswith("/") or ".." in relative.parts or details["type"] != "file":
                continue
            file = self.folder / relative
            present[file] = [details.get(name) for name in ("size", "ETag", "etag", "LastModified", "updated")]
            if self._copied.get(file) != present[file]:
                file.parent.mkdir(parents=True, exist_ok=True)
                # Renamed into place, because a loaded model may have the old file mapped.
                partial = file.with_name(f".{file.name}.partial")
                self._store.get_file(key, str(partial))
                partial.replace(file)
                self._copied[file] = present[file]
        for file in self._copied.keys() - present.keys():
            del self._copied[file]
            file.unlink()
            for folder in file.parents:
                if folder == self.folder or any(folder.iterdir()):
                    break
                folder.rmdir()
