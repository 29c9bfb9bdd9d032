"""sentence-transformers' modules.json, and the folders that it names."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from opweave import Array, ModelError
from opweave.formats import read_json
from opweave.formats.safetensors import read_tensors
from opweave.formats.torch_weights import read_torch_weights
from opweave_server.config.own_files import OwnFiles
from opweave_server.tasks.text.embedding import SIMILARITIES, Head
from opweave_server.tasks.text.pooling import DENSE_ACTIVATIONS, POOLING_MODES, Dense, LayerNorm, Normalize, Step

# Early versions named this file after the architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
TRANSFORMER_FILES = tuple(f"sentence_{name}_config.json" for name in _ARCHITECTURES)
WEIGHT_READERS = {"model.safetensors": read_tensors, "pytorch_model.bin": read_torch_weights}
# Older files have a flag for each mode. Several modes are concatenated in this order.
_OLD_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Module(NamedTuple):
    """One entry of modules.json: a step after the transformer, such as pooling."""

    kind: str
    """The name of its class. The package has moved between versions."""
    path: str


def read_modules(files: OwnFiles) -> list[Module] | None:
    """The modules after the transformer, or None if there is no modules.json."""
    if not (file := files.find("modules.json")):
        return None
    entries = read_json(file, [])
    if not all(
        isinstance(e, dict) and isinstance(e.get("type"), str) and isinstance(e.get("path"), str) for e in entries
    ):
        raise ModelError("each entry of modules.json must have a `type` and a `path`")
    modules = [Module(entry["type"].rpartition(".")[2], entry["path"]) for entry in entries]
    if not modules or modules[0].kind != "Transformer":
        raise ModelError(f"modules.json starts with {modules[0].kind if modules else 'nothing'}, not with Transformer")
    # Dropout does nothing outside training.
    return [module for module in modules[1:] if module.kind != "Dropout"]


def transformer_settings(files: OwnFiles) -> dict[str, Any]:
    name = next(filter(files.find, TRANSFORMER_FILES), TRANSFORMER_FILES[0])
    settings = files.json(name)
    unknown = [key for key in ("processing_kwargs", "query_expansion") if settings.get(key)]
    # These would change config.json before the model is built.
    unknown += [f"{key} in its config" for key in _arguments(settings, "config_args", "config_kwargs")]
    # With the modality `message`, sentence-transformers puts each text into a chat template.
    if isinstance(modalities := settings.get("modality_config"), dict) and "message" in modalities:
        unknown.append("a chat template")
    if unknown:
        raise ModelError(f"{name} asks for {unknown[0]}, which opweave does not apply")
    return settings


def tokenizer_arguments(files: OwnFiles) -> dict[str, Any]:
    """What sentence-transformers passes to the tokenizer. It outranks tokenizer_config.json and `max_seq_length`."""
    return _arguments(transformer_settings(files), "tokenizer_args", "processor_kwargs")


def _arguments(settings: Mapping[str, Any], old_key: str, key: str) -> dict[str, Any]:
    if not isinstance(given := settings.get(old_key) or settings.get(key) or {}, dict):
        raise ModelError(f"`{key}` in the settings of the module Transformer is not an object")
    return {name: value for name, value in given.items() if name != "trust_remote_code"}


def is_cross_encoder(files: OwnFiles) -> bool:
    marks = {"sbert_ce_default_activation_function", "sentence_transformers"}.intersection(files.json("config.json"))
    return bool(marks) or files.json("config_sentence_transformers.json").get("model_type") == "CrossEncoder"


def pools_prompt(files: OwnFiles, modules: list[Module]) -> bool:
    configs = [files.json(posixpath.join(each.path, "config.json")) for each in modules if each.kind == "Pooling"]
    return all(config.get("include_prompt", True) for config in configs)


def read_head(files: OwnFiles, modules: list[Module], head: Head) -> Head:
    """Adds what the files say to `head`, whose `width` is that of a token's vector. Its own `modes` outrank theirs."""
    if modules and modules[0].kind == "Pooling":
        name = posixpath.join(modules[0].path, "config.json")
        if not (head.modes or files.find(name)):
            raise ModelError(f"modules.json names {name}, which is missing; add it, or set the parameter text_pooling")
        modes = head.modes or _modes(files.json(name), name)
        head, modules = replace(head, modes=modes, pools_prompt=pools_prompt(files, modules)), modules[1:]
    elif not head.modes:
        problem = f"has {modules[0].kind} where Pooling is due" if modules else "has no Pooling"
        raise ModelError(f"modules.json {problem}; set the parameter text_pooling")
    width = head.width and head.width * len(head.modes)
    normalize = bool(modules) and modules[-1].kind == "Normalize"
    steps = []
    for module in modules[:-1] if normalize else modules:
        step, width = _step(files, module, width)
        steps.append(step)
    return replace(head, steps=steps, normalize=normalize, width=width)


def with_model_settings(files: OwnFiles, head: Head) -> Head:
    config = files.json("config_sentence_transformers.json")
    similarity, kept = config.get("similarity_fn_name") or "cosine", config.get("truncate_dim")
    similarity = "dot" if similarity == "dot_product" else similarity
    if similarity not in SIMILARITIES or not (kept is None or (type(kept) is int and kept > 0)):
        raise ModelError("config_sentence_transformers.json has an unknown similarity_fn_name or truncate_dim")
    return replace(head, similarity=similarity, default_width=kept and min(kept, head.width or kept))


def _modes(config: Mapping[str, Any], name: str) -> list[str]:
    flagged = [mode for flag, mode in _OLD_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, given)) if isinstance(given, list) else [str(given)]
    if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
        raise ModelError(f"{name} has the unknown mode '{unknown[0]}'; set the parameter text_pooling")
    return modes


def _step(files: OwnFiles, module: Module, width: int | None) -> tuple[Step, int | None]:
    """The step, and the width of its result."""
    if module.kind == "Normalize":
        return Normalize(), width
    if module.kind not in ("Dense", "LayerNorm"):
        raise ModelError(
            f"modules.json has a module {module.kind}, which opweave does not know. Export a model that includes it, "
            "or set the parameter text_pooling to none for the model's own outputs"
        )
    names = [posixpath.join(module.path, each) for each in WEIGHT_READERS]
    name = next(filter(files.find, names), names[0])
    if not (file := files.find(name)):
        raise ModelError(f"the module {module.kind} needs {' or '.join(names)}")
    weights, config = WEIGHT_READERS[file.name](file), files.json(posixpath.join(module.path, "config.json"))

    def tensor(key: str, *shape: int | None) -> Array:
        array = weights.get(key)
        if (
            array is None
            or array.ndim != len(shape)
            or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True))
        ):
            raise ModelError(f"{name} has no {key} of shape {[size or -1 for size in shape]}")
        return array

    if module.kind == "LayerNorm":
        weight = tensor("norm.weight", width)
        return LayerNorm(weight, tensor("norm.bias", len(weight))), len(weight)
    activation = str(config.get("activation_function", "Tanh") or "Identity").rpartition(".")[2]
    if activation not in DENSE_ACTIVATIONS:
        raise ModelError(f"{module.path} has the activation {activation}, not one of {', '.join(DENSE_ACTIVATIONS)}")
    if {config.get(f"module_{side}_name") or "sentence_embedding" for side in ("input", "output")} != {
        "sentence_embedding"
    }:
        raise ModelError(f"{module.path} works on something other than the sentence's embedding")
    weight = tensor("linear.weight", None, width)
    bias = tensor("linear.bias", len(weight)) if config.get("bias", True) else 0.0
    residual = bool(config.get("use_residual"))
    projects = residual and weight.shape[0] != weight.shape[1]
    return Dense(weight, bias, activation, tensor("residual.weight", *weight.shape) if projects else residual), len(
        weight
    )
