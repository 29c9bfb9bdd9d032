"""A model's config in its JSON form, and the changes that `auto_complete_config` may make to it."""

import json
from collections.abc import Mapping
from typing import Any

_REQUIRED = ("name", "data_type", "dims")


class ModelConfig:
    """What `auto_complete_config` gets and returns. As in Triton, contradicting config.pbtxt raises ValueError."""

    def __init__(self, model_config: str) -> None:
        # Models written for Triton reach for this attribute by name.
        self._model_config: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        """It may raise the config's size, but not lower it."""
        if (configured := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"the config has max_batch_size {configured}, and the model only takes {max_batch_size}")
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in "sequence_batching", "ensemble_scheduling":
            if scheduler in self._model_config:
                raise ValueError(f"the config has {scheduler}, and the model asks for dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy only has 'decoupled', not {min(unknown)!r}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(f"the config has {key} {policy[key]}, and the model says {value}")

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add_tensor("input", input, {*_REQUIRED, "optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add_tensor("output", output, {*_REQUIRED})

    def _add_tensor(self, side: str, tensor: Mapping[str, Any], allowed: set[str]) -> None:
        """Add a tensor, or fill in what the config leaves out of the one that has its name."""
        subject = f"{side} {tensor['name']!r}" if "name" in tensor else f"an {side}"
        if unknown := tensor.keys() - allowed:
            raise ValueError(f"{subject} has {min(unknown)!r}, and may only have {', '.join(sorted(allowed))}")
        if missing := [key for key in _REQUIRED if key not in tensor]:
            raise ValueError(f"{subject} lacks {missing[0]!r}")
        given = {**tensor, "dims": list(tensor["dims"])}
        configured = _tensor_config(self._model_config, side, given["name"])
        if configured is None:
            self._model_config[side].append(given)
            return
        for key, value in given.items():
            if configured.get(key, value) not in (value, "TYPE_INVALID", []):
                raise ValueError(f"{subject} has {key} {configured[key]} in the config, and the model says {value}")
        configured.update(given)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _tensor_config(model_config, "input", name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _tensor_config(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _tensor_config(model_config: Mapping[str, Any], side: str, name: str) -> dict[str, Any] | None:
    return next((tensor for tensor in model_config.get(side, ()) if tensor["name"] == name), None)
