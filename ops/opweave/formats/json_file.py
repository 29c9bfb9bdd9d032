"""Reads the JSON files that go with a model, such as config.json."""

import json
from pathlib import Path
from typing import Any, TypeVar

from opweave.errors import ModelError, one_line

Json = TypeVar("Json", dict[str, Any], list[Any])


def read_json(file: Path, like: Json) -> Json:
    """A file that holds an object or a list, as `like` is."""
    try:
        # Python writes NaN, Infinity and integers of any size into these files, which stricter parsers refuse.
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror or one_line(error)}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON: {one_line(error)}") from None
    if not isinstance(document, type(like)):
        raise ModelError(f"{file} does not hold a JSON {'object' if isinstance(like, dict) else 'list'}")
    return document
