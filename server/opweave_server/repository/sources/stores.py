"""A repository in an object store, kept as a local copy."""

import re
import shutil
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
    """A local folder that `update` brings in line with a path in an object store."""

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
        self._folders: set[Path] = set()

    def update(self) -> None:
        try:
            if not self._store.exists(str(self._root)):
                raise FileNotFoundError("there is nothing at this path, or the credentials do not allow listing it")
            self._copy_changes(self._store.find(str(self._root), detail=True))
        except Exception as error:
            raise ModelError(f"cannot read {self._address}: {one_line(error)}") from error

    def _copy_changes(self, listing: dict[str, dict[str, Any]]) -> None:
        present, folders = {}, set[Path]()
        for key, details in listing.items():
            relative = PurePosixPath(key).relative_to(self._root)
            if ".." in relative.parts:
                continue
            path = self.folder / relative
            # A store shows an empty folder, such as an ensemble's version, as an object whose key ends with a slash.
            if key.endswith("/") or details["type"] != "file":
                folders.add(path)
            else:
                present[path] = [details.get(name) for name in ("size", "ETag", "etag", "LastModified", "updated")]
        for file in self._copied.keys() - present.keys():
            del self._copied[file]
            file.unlink()
        parents = {parent for path in (*folders, *present) for parent in path.parents}
        folders |= {parent for parent in parents if parent.is_relative_to(self.folder)}
        # The deepest paths are deleted first, because deleting a folder also deletes what is in it.
        for folder in sorted(self._folders - folders - {self.folder}, reverse=True):
            shutil.rmtree(folder)
        self._folders = folders
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for file, state in present.items():
            if self._copied.get(file) != state:
                file.parent.mkdir(parents=True, exist_ok=True)
                # Renamed into place, because a loaded model may have the old file mapped.
                partial = file.with_name(f".{file.name}.partial")
                self._store.get_file(str(self._root / file.relative_to(self.folder)), str(partial))
                partial.replace(file)
                self._copied[file] = state
