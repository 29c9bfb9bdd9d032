"""How a model's texts are tokenised, cut and padded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opweave import ModelError, TensorSpec
from opweave.errors import one_line
from opweave_server.config.own_files import OwnFiles
from opweave_server.config.text import tokenizer_files
from opweave_server.config.text.modules import tokenizer_arguments, transformer_settings
from opweave_server.tasks.text.encoder import MASK, Encoder

# Where nothing states a limit, a longer text is refused, because attention's memory grows with the square of it.
_UNSTATED_LIMIT = 512
# transformers writes 1e30 for "no limit".
_LARGEST_REAL_LIMIT = 1 << 31
# These model types number positions from the padding id + 1, so the first position embeddings go unused.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


def read_encoder(files: OwnFiles, inputs: Sequence[TensorSpec], most_tokens: int | None) -> Encoder:
    """Read how the model's texts are tokenised. `most_tokens` is `text_max_tokens`, which overrides the files."""
    config, settings = files.json("config.json"), tokenizer_files.tokenizer_settings(files)
    sentence = transformer_settings(files)
    try:
        tokenizer = tokenizer_files.read_tokenizer(files, sentence.get("do_lower_case") is True)
        cut, padding = tokenizer.truncation, tokenizer.padding
        # The padding and truncation in tokenizer.json are only what its author last used, and often pad to the limit.
        tokenizer.truncation = tokenizer.padding = None
        compiled = tokenizer.compile()
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        name = "tokenizer.json" if files.find("tokenizer.json") else "the vocabulary"
        raise ModelError(f"text needs {name}, which is not valid: {one_line(error)}") from None
    positions = _positions(config)
    length = tokenizer_arguments(files).get("model_max_length", sentence.get("max_seq_length"))
    stated = _first_limit(length, settings.get("model_max_length"), settings.get("max_len"))
    stated = min(filter(None, [stated, positions]), default=None) or (cut.max_length if cut else None)
    wanted, fixed = most_tokens or stated, (inputs[0].shape or (None, None))[1]
    pad_token = tokenizer_files.special_token(files, "pad")
    pad_ids = [pad_token and compiled.token_to_id(pad_token), padding and padding.pad_id, config.get("pad_token_id")]
    # The attention mask hides the padding, so any id will do for it.
    pad_ids += [0] if any(spec.name == MASK for spec in inputs) else []
    encoder = Encoder(
        tokenizer=compiled,
        aligner=tokenizer_files.aligner_of(tokenizer, compiled),
        inputs=inputs,
        most_tokens=min(filter(None, [wanted, fixed]), default=_UNSTATED_LIMIT),
        cuts=bool(most_tokens or (stated and stated <= (fixed or stated))),
        splits_special=settings.get("split_special_tokens") is True,
        cut_side=str(settings.get("truncation_side") or (cut.direction if cut else "right")),
        pad_id=next((each for each in pad_ids if type(each) is int), None),
        pads_left=(settings.get("padding_side") or (padding and padding.direction)) == "left",
    )
    return _with_prompts(encoder, files.json("config_sentence_transformers.json"))


def _first_limit(*values: Any) -> int | None:
    return next((value for value in values if type(value) is int and 0 < value < _LARGEST_REAL_LIMIT), None)


def _positions(config: Mapping[str, Any]) -> int | None:
    positions = _first_limit(config.get("max_position_embeddings"), config.get("n_positions"))
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        pad_id = config.get("pad_token_id")
        return _first_limit(positions - 1 - (pad_id if type(pad_id) is int else 1))
    return positions


def _with_prompts(encoder: Encoder, config: Mapping[str, Any]) -> Encoder:
    prompts, default = config.get("prompts") or {}, config.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise ModelError("`prompts` in config_sentence_transformers.json does not map names to texts")
    if default is not None and default not in list(prompts):
        raise ModelError(f"config_sentence_transformers.json has no prompt {default!r}, which is its default")
    prompts = {name: prompt or "" for name, prompt in prompts.items()}
    return replace(encoder, prompts=prompts, default_prompt=prompts.get(default, ""))
