"""Whether a model can take text, and the `text_` parameters of its config."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from opweave import TensorSpec
from opweave.formats import folders
from opweave_server.config.spec import ModelSpec
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.signature import TensorInfo
from opweave_server.tasks.text import EMBEDDING, IDS, TEXT, TOKEN_FIELDS, Pooling, Tokenizing

TOKENIZER_FILE = "tokenizer.json"


def tokenizer_names(model_file: str) -> list[str]:
    """Where its tokenizer may be: beside it, or above the folder `onnx` in which the hub's repositories keep models."""
    folder = posixpath.dirname(model_file)
    above = [posixpath.dirname(folder)] if posixpath.basename(folder) == "onnx" else []
    return [posixpath.join(each, TOKENIZER_FILE) for each in (folder, *above)]


TEXT_PARAMETERS = ("text_max_tokens", "text_pooling", "text_normalize")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUTS = (EMBEDDING, "sentence_embedding")


def tokenizing(config: ModelSpec, inputs: Sequence[TensorSpec], places: Sequence[Path]) -> Tokenizing | None:
    """With no parameter asking for it, a model that cannot take text is simply served without."""
    given = [key for key in TEXT_PARAMETERS if config.parameter(key)]
    tokens = sorted((spec for spec in inputs if spec.name in TOKEN_FIELDS), key=lambda spec: spec.name != IDS)
    file = next((place for place in places if place.is_file()), None) if tokens else None
    others = [spec.name for spec in inputs if spec not in tokens and (not spec.optional or spec.name == TEXT)]
    if not tokens or tokens[0].name != IDS or others or len(tokens[0].shape or "nn") != 2:
        problem = f"needs a model that takes {IDS} [texts, tokens], and nothing but {', '.join(TOKEN_FIELDS)}"
    elif config.sequences:
        problem = "does not go with sequence_batching"
    elif file is None:
        problem = "needs a tokenizer.json beside the model"
    elif all(folders.leads_outside(file, home) for home in (file.parent, config.folder or file.parent)):
        problem = f"needs a tokenizer, and {file} {folders.LEADS_OUTSIDE}"
    else:
        return _checked(config, file, tokens, given)
    if given:
        raise config.parameter_error(given[0], problem)
    return None


def _checked(config: ModelSpec, file: Path, tokens: Sequence[TensorSpec], given: Sequence[str]) -> Tokenizing:
    most = config.parameter("text_max_tokens").strip()
    if most and not (most.isdecimal() and 0 < int(most) < 1 << 31):
        raise config.parameter_error("text_max_tokens", f"is '{most}', not a number of tokens")
    made = Tokenizing(file, tokens, int(most) if most else None)
    try:
        _ = given and made.tokenizer
    except BadRequest as error:
        raise config.parameter_error(given[0], f"cannot be honoured: {error}") from None
    return made


def pooling(config: ModelSpec, outputs: Sequence[TensorInfo]) -> Pooling | None:
    """By default an encoder's token vectors are averaged and normalised, as most sentence models are trained."""
    names = {port.name for port in outputs}
    usable = [p for p in outputs if p.datatype.startswith("FP") and (p.shape is None or len(p.shape) == 3)]
    known = [port for port in usable if port.name in _TOKEN_OUTPUTS]
    default = "mean" if known and names.isdisjoint(_POOLED_OUTPUTS) else "none"
    kind = config.choice("text_pooling", ["mean", "cls", "none"], default)
    normalize = config.choice("text_normalize", ["true", "false"], "true") == "true"
    if kind == "none":
        return None
    if not usable or EMBEDDING in names:
        raise config.parameter_error("text_pooling", f"needs an output of rank 3, and none that is called {EMBEDDING}")
    return Pooling((known or usable)[0], kind == "mean", normalize)
