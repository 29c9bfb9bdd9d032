"""`hf://OWNER/REPO[@REVISION]/FILE`: a model from the Hugging Face hub, through its own cache."""

import logging
import os
import posixpath
from pathlib import Path
from urllib.parse import quote

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import identify, is_model_file
from opweave_server.config.text_config import tokenizer_names
from opweave_server.observe.logs import log
from opweave_server.repository.sources.disk import ModelLocation

PREFIX = "hf://"


def download(address: str) -> ModelLocation:
    """The model, named after its repository. With no network, what the cache has is used."""
    # Read once, at the import. Otherwise the library makes a request of its own, and reports who runs it.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download, parse_hf_uri

    # Its records reach our log too, so a handler of its own would write each twice.
    logging.getLogger("huggingface_hub").handlers.clear()
    try:
        place = parse_hf_uri(address.rstrip("/"))
    except errors.HfUriError:
        place = None
    if place is None or place.type != "model":
        raise ModelError(f"{address} is not of the form hf://OWNER/REPO[@REVISION]/FILE, for a model's repository")
    repository, revision, filename = place.id, place.revision, place.path_in_repo
    try:
        if not filename or address.endswith("/"):
            raise ModelError(f"{address} names no file. {_candidates(repository, revision)}")
        try:
            file = Path(hf_hub_download(repository, filename, revision=revision))
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"{address} does not exist. {_candidates(repository, revision)}") from None
        # The weights must come from the same commit, even if the branch moves meanwhile.
        snapshot = file.parents[len(Path(filename).parts) - 1]
        commit = snapshot.name
        for path in identify(file).files(file):
            _download_if_there(repository, commit, path.relative_to(snapshot).as_posix())
        for location in tokenizer_names(filename):
            # Most models have none, and any model is of use without.
            try:
                if _download_if_there(repository, commit, location):
                    break
            except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
                log.warning("going on without %s, if %s has one: %s", location, repository, _reason(error))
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
    return ModelLocation(posixpath.basename(repository), {1: file})


def _reason(error: Exception) -> str:
    from huggingface_hub import errors

    # Its own text blames the connection, also for a rate limit, a token without the right, and offline mode.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return f"it is not in the cache, and asking the hub failed: {one_line(error.__cause__)}"
    return one_line(error)


def _download_if_there(repository: str, commit: str, filename: str) -> bool:
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    # `hf_hub_download` notes a missing file, and asks for it again all the same: with no network, through all retries.
    if try_to_load_from_cache(repository, filename, revision=commit) is _CACHED_NO_EXIST:
        return False
    try:
        hf_hub_download(repository, filename, revision=commit)
    except errors.RemoteEntryNotFoundError:
        return False
    return True


def _candidates(repository: str, revision: str | None) -> str:
    from huggingface_hub import constants, model_info

    # Unlike a download, this call has no timeout by default.
    listing = model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = [sibling.rfilename for sibling in listing.siblings or ()]
    at = f"@{quote(revision, safe='')}" if revision else ""
    addresses = "".join(f"\n  {PREFIX}{repository}{at}/{file}" for file in files if is_model_file(file))
    return f"The models in {repository} are:{addresses}" if addresses else f"{repository} has no model that we read."
