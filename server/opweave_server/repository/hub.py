"""`hf://OWNER/REPO[@REVISION]/FILE`: a model from the Hugging Face hub, through its own cache."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import ONNX, identify, is_model_file, onnx_outline
from opweave_server.repository.discovery import Found

PREFIX = "hf://"
TOKENIZER_FILE = "tokenizer.json"
_ADDRESS = re.compile(r"hf://([^/@]+/([^/@]+))(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")


def download(address: str) -> Found:
    """The model, named after its repository. With no network, what the cache has is used."""
    from huggingface_hub import errors, hf_hub_download

    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ModelError(f"{address} is not of the form hf://OWNER/REPO[@REVISION]/FILE")
    repository, name, revision, filename = parts[1], parts[2], parts[3] and unquote(parts[3]), parts[4] or ""
    try:
        if not filename or filename.endswith("/"):
            raise ModelError(f"{address} names no file. {_candidates(repository, revision)}")
        try:
            file = Path(hf_hub_download(repository, filename, revision=revision))
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"{address} does not exist. {_candidates(repository, revision)}") from None
        # The weights must come from the same commit, even if the branch moves meanwhile.
        commit = file.parents[filename.count("/")].name
        for location in (
            onnx_outline.external_locations(onnx_outline.read(file), file) if identify(file) is ONNX else ()
        ):
            hf_hub_download(repository, posixpath.normpath(posixpath.join(filename, "..", location)), revision=commit)
        for location in tokenizer_names(filename):
            # Most models have none, and any model is of use without.
            with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
                hf_hub_download(repository, location, revision=commit)
                break
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{address} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"the hub has no repository {repository}; if it is private, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repository} has no revision '{revision}'") from None
    except Exception as error:
        raise ModelError(f"cannot download {address}: {one_line(error)}") from error
    return Found(name, {1: file})


def tokenizer_names(model_file: str) -> list[str]:
    """Where its tokenizer may be: beside it, or above the folder `onnx` in which the hub's repositories keep models."""
    folder = posixpath.dirname(model_file)
    above = [posixpath.dirname(folder)] if posixpath.basename(folder) == "onnx" else []
    return [posixpath.join(each, TOKENIZER_FILE) for each in (folder, *above)]


def _candidates(repository: str, revision: str | None) -> str:
    from huggingface_hub import model_info

    files = [sibling.rfilename for sibling in model_info(repository, revision=revision).siblings or ()]
    at = f"@{revision}" if revision else ""
    addresses = "".join(f"\n  {PREFIX}{repository}{at}/{file}" for file in files if is_model_file(file))
    return f"The models in {repository} are:{addresses}" if addresses else f"{repository} has no model that we read."
