"""`hf://OWNER/REPO[@REVISION][/FILE]`: a model from the Hugging Face hub with its own files, through its cache."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import HUB_MODEL_FILES, identify, is_model_file, is_plain_relative, read_json
from opweave_server.config.own_files import homes_of
from opweave_server.config.spec import Download
from opweave_server.config.text.modules import TRANSFORMER_FILES, WEIGHT_READERS
from opweave_server.observe.logs import log
from opweave_server.repository.sources.disk import ModelLocation

PREFIX = "hf://"
_PICTURE_FILES = ("preprocessor_config.json", "processor_config.json", "infer_cfg.yml", "inference.yml")
_FIRST_FILES = ("config.json", "modules.json", "tokenizer.json", "tokenizer_config.json", *_PICTURE_FILES)
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")
# A converted model shares these config fields with its source. A fine-tuned one often does not.
_SAME_IN_A_CONVERSION = ("architectures", "model_type", "hidden_size", "num_hidden_layers", "vocab_size", "id2label")
_WEIGHTED = ("Dense", "LayerNorm")
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class _Snapshot:
    """One commit of a repository, so that all files come from it even if the branch moves meanwhile."""

    repository: str
    folder: Path

    def fetch(self, name: str) -> Path | None:
        """A file, or None if the repository lacks it."""
        from huggingface_hub import is_offline_mode, try_to_load_from_cache

        # The cache answers with a marker for a file that is known to be missing. `hf_hub_download` would ask for
        # such a file again: with no network, through all its retries.
        if (cached := try_to_load_from_cache(self.repository, name, revision=self.folder.name)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        # A cache that was filled for offline use has no such markers.
        if is_offline_mode():
            return None
        return _file(self.repository, self.folder.name, name)

    def fetch_each(self, homes: Sequence[PurePosixPath], names: Iterable[str]) -> dict[str, Path]:
        """Each of the files that exist, from the first folder that has it."""

        def first(name: str) -> tuple[str, Path | None]:
            return name, next(filter(None, (self.fetch(str(home / name)) for home in homes)), None)

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return {name: file for name, file in pool.map(first, names) if file}


def download(address: str) -> ModelLocation:
    """The model, named after its repository. With no network, what the cache has is used."""
    # huggingface_hub reads this once, as it is imported. Without it, the library sends telemetry.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, logging, parse_hf_uri

    # The library's records reach our log too, so its own handler would write each one twice.
    logging.get_logger().handlers.clear()
    try:
        place = parse_hf_uri(address.rstrip("/"))
    except errors.HfUriError:
        place = None
    if place is None or place.type != "model":
        raise ModelError(f"{address} is not of the form hf://OWNER/REPO[@REVISION][/FILE], for a model's repository")
    repository, revision, filename = place.id, place.revision, place.path_in_repo
    try:
        if filename and address.endswith("/"):
            raise ModelError(f"{address} names no file. {_candidates(repository, revision)}")
        if not (first := _first_of(repository, revision, [filename] if filename else HUB_MODEL_FILES)):
            lack = "does not exist" if filename else f"has none of {', '.join(HUB_MODEL_FILES)}"
            raise ModelError(f"{address} {lack}. {_candidates(repository, revision)}")
        snapshot, file = first
        for path in identify(file).files(file):
            snapshot.fetch(path.relative_to(snapshot.folder).as_posix())
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{address} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"the hub has no repository {repository}; if it is private, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repository} has no revision '{revision}'; write a slash in its name as %2F") from None
    except Exception as error:
        raise ModelError(f"cannot download {address}: {_reason(error)}") from error
    return ModelLocation(posixpath.basename(repository), {1: file}, download=_described(snapshot, file))


def _first_of(repository: str, revision: str | None, names: Sequence[str]) -> tuple[_Snapshot, Path] | None:
    """The first of these files that the repository has. If the hub does not answer, the first that the cache has."""
    from huggingface_hub import errors

    unanswered = None
    for name in names:
        try:
            if file := _file(repository, revision, name, cache_only=bool(unanswered)):
                return _Snapshot(repository, file.parents[len(PurePosixPath(name).parts) - 1]), file
        except errors.LocalEntryNotFoundError as error:
            unanswered = unanswered or error
    if unanswered:
        raise unanswered
    return None


def _file(repository: str, revision: str | None, name: str, cache_only: bool = False) -> Path | None:
    """None if the hub says that there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision, local_files_only=cache_only))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # A mirror may answer with a plain 404, without the header by which the library knows a missing file.
        if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None
        raise


def _described(snapshot: _Snapshot, file: Path) -> Download:
    """Fetch the files that describe the model. It takes tensors without them, so a failure here is not fatal."""
    repository, source = snapshot.repository, None
    try:
        own = _fetch_descriptions(snapshot, homes_of(PurePosixPath(file.relative_to(snapshot.folder))))
        if ".safetensors" not in file.suffixes and own.keys().isdisjoint(["modules.json", *_PICTURE_FILES]):
            source = _source_of(snapshot, own)
    except Exception as error:
        problem = f"the files that describe {repository} could not be downloaded: {_reason(error)}"
        log.warning("only tensors will be served, because %s", problem)
        return Download(repository, problem=problem)
    return Download(repository, source)


def _fetch_descriptions(
    snapshot: _Snapshot, homes: Sequence[PurePosixPath], at_hand: Mapping[str, Path] = {}
) -> dict[str, Path]:
    """Returns the files at hand, and those of the first round, which decide what else is needed."""
    files = {**at_hand, **snapshot.fetch_each(homes, [name for name in _FIRST_FILES if name not in at_hand])}
    names: list[str] = []
    if "tokenizer.json" in files or "tokenizer_config.json" in files or "config.json" in files:
        names += ["special_tokens_map.json", *(() if "tokenizer.json" in files else _VOCABULARY_FILES)]
    modules = _modules(files["modules.json"]) if "modules.json" in files else {}
    if modules:
        usual, others = TRANSFORMER_FILES[:1], TRANSFORMER_FILES[1:]
        names += ["config_sentence_transformers.json", *(() if snapshot.fetch_each(homes, usual) else others)]
        names += [posixpath.join(path, "config.json") for path in modules if path]
    snapshot.fetch_each(homes, names)
    for path in (path for path, kind in modules.items() if path and kind.endswith(_WEIGHTED)):
        any(snapshot.fetch_each(homes, [posixpath.join(path, name)]) for name in WEIGHT_READERS)
    return files


def _modules(file: Path) -> dict[str, str]:
    """The class of each folder in a modules.json. If the file is damaged, loading the model will say so."""
    with suppress(ModelError, KeyError, TypeError):
        return {m["path"]: str(m["type"]) for m in read_json(file, []) if is_plain_relative(m["path"])}
    return {}


def _source_of(snapshot: _Snapshot, own: Mapping[str, Path]) -> Path | None:
    """The folder with the files of the model that this one was converted from, if its card or config names that."""
    from huggingface_hub import errors

    config = read_json(own["config.json"], {}) if "config.json" in own else {}
    card = _card(snapshot)
    if card.get("base_model_relation") not in (None, "quantized") or "generated_from_trainer" in str(card.get("tags")):
        return None
    named = card.get("base_model") or config.get("_name_or_path")
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    if not isinstance(named, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", named) or named == snapshot.repository:
        return None
    try:
        first = _first_of(named, None, ["config.json"])
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        # `_name_or_path` may be a folder on its author's machine.
        log.warning("going on without the files of %s, which %s names: %s", named, snapshot.repository, _reason(error))
        return None
    if first is None:
        return None
    source = first[0]
    theirs = read_json(first[1], {})
    if any(config[key] != theirs[key] for key in _SAME_IN_A_CONVERSION if key in config and key in theirs):
        return None
    _fetch_descriptions(source, [PurePosixPath()], own)
    return source.folder


def _card(snapshot: _Snapshot) -> dict[str, Any]:
    """The metadata at the top of the repository's README.md."""
    from huggingface_hub import metadata_load

    if file := snapshot.fetch("README.md"):
        # Cards are written by hand, and a faulty one only means that it names no source.
        with suppress(Exception):
            return metadata_load(file) or {}
    return {}


def _reason(error: Exception) -> str:
    from huggingface_hub import errors

    # The library's message blames the connection even for a rate limit, a refused token or offline mode.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return f"it is not in the cache, and asking the hub failed: {one_line(error.__cause__)}"
    return one_line(error)


def _candidates(repository: str, revision: str | None) -> str:
    from huggingface_hub import constants, model_info

    # Unlike a download, this call has no timeout by default.
    listing = model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = [sibling.rfilename for sibling in listing.siblings or ()]
    at = f"@{quote(revision, safe='')}" if revision else ""
    addresses = "".join(f"\n  {PREFIX}{repository}{at}/{file}" for file in files if is_model_file(file))
    return f"The models in {repository} are:{addresses}" if addresses else f"{repository} has no model that we read."
