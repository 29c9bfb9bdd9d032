"""A model's tokenizer, from tokenizer.json or from an older repository's vocabulary."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from opweave import ModelError
from opweave_server.config.own_files import OwnFiles
from opweave_server.config.source import read_text
from opweave_server.config.text.modules import tokenizer_arguments
from opweave_server.tasks.text.offsets import Aligner

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer, Tokenizer

_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
# The tokenizer classes, or model types, that can be rebuilt from a vocabulary, with their special tokens.
_FAMILIES = {
    **dict.fromkeys(["bert", "distilbert", "electra", "mobilebert", "convbert", "squeezebert"], _BERT_TOKENS),
    "mpnet": _ROBERTA_TOKENS | {"unk": "[UNK]"},
    "roberta": _ROBERTA_TOKENS,
}
_BERT_SETTINGS = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
_BERT_SETTINGS |= {"tokenize_chinese_chars": "handle_chinese_chars"}
# To BERT, a longer word is unknown.
_LONGEST_WORD = 100
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def has_tokenizer(files: OwnFiles) -> bool:
    return any(map(files.find, ["tokenizer.json", "vocab.txt", "vocab.json"]))


def tokenizer_settings(files: OwnFiles) -> dict[str, Any]:
    return files.json("special_tokens_map.json") | files.json("tokenizer_config.json") | tokenizer_arguments(files)


def special_token(files: OwnFiles, role: str) -> str | None:
    """The special token that has this role, such as `pad`."""
    token = tokenizer_settings(files).get(f"{role}_token") or _FAMILIES.get(_family(files), {}).get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def read_tokenizer(files: OwnFiles, lower_case: bool) -> "Tokenizer":
    """`lower_case` is sentence-transformers' own setting, which comes before the tokenizer's steps."""
    from tokenizers import Tokenizer, normalizers, piece_normalizers, set_max_threads

    # Texts are tokenised in the server's own threads, so that the library's pool does not go past the budget.
    set_max_threads(1)
    file = files.find("tokenizer.json")
    tokenizer = Tokenizer.from_str(read_text(file)) if file else _from_vocabulary(files)
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer) and _family(files) in _FAMILIES:
        # For these classes transformers lets tokenizer_config.json outrank tokenizer.json.
        for key, value in tokenizer_settings(files).items():
            if key in _BERT_SETTINGS and value is not None:
                setattr(tokenizer.normalizer, _BERT_SETTINGS[key], value)
    if _family(files) == "roberta" and (prefix := tokenizer_settings(files).get("add_prefix_space")) is not None:
        tokenizer.piece_normalizer = piece_normalizers.PrefixSpace() if prefix else None
    if lower_case:
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer


def _family(files: OwnFiles) -> str:
    config = files.json("config.json")
    name = tokenizer_settings(files).get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type")
    return str(name or "").removesuffix("Fast").removesuffix("Tokenizer").lower()


def _from_vocabulary(files: OwnFiles) -> "Tokenizer":
    from tokenizers import AddedToken, processors

    family, settings = _family(files), tokenizer_settings(files)
    if family not in _FAMILIES or settings.get("do_basic_tokenize") is False or settings.get("never_split"):
        raise ModelError(
            "there is no tokenizer.json, and the other files do not describe a plain BERT, MPNet or RoBERTa tokenizer. "
            "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    special = {role: str(special_token(files, role)) for role in _BERT_TOKENS}
    tokenizer, vocabulary = _byte_pairs(files) if family == "roberta" else _word_pieces(files, special["unk"])
    if missing := [special[role] for role in ("cls", "sep", "unk") if special[role] not in vocabulary]:
        raise ModelError(f"the vocabulary lacks the special token {missing[0]}")
    first, separator = ({"ids": [vocabulary[special[role]]]} for role in ("cls", "sep"))
    single: list[dict[str, Any]] = [first, {"seq": "A"}, separator]
    if _FAMILIES[family] is _BERT_TOKENS:
        second: list[dict[str, Any]] = [{"seq": "B", "type_id": 1}, {**separator, "type_id": 1}]
    else:
        second = [separator, {"seq": "B", "type_id": 0}, separator]
    tokenizer.post_processor = processors.TemplateProcessing(single, [*single, *second])
    for role, name in special.items():
        if name in vocabulary:
            # RoBERTa's mask token takes the space before it along.
            tokenizer.add_special_tokens(
                [AddedToken(name, lstrip=family == "roberta" and role == "mask", special=True)]
            )
    added: dict[int, Any] = {number: {"content": token} for token, number in files.json("added_tokens.json").items()}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    for _, token in sorted(added.items()):
        tokenizer.add_tokens([AddedToken(token["content"], **{key: token[key] for key in flags if key in token})])
    return tokenizer


def _word_pieces(files: OwnFiles, unknown: str) -> tuple["Tokenizer", Mapping[str, int]]:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    vocabulary = {token: number for number, token in enumerate(_lines(_needed(files, "vocab.txt")))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=_LONGEST_WORD))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, vocabulary


def _byte_pairs(files: OwnFiles) -> tuple["Tokenizer", Mapping[str, int]]:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    lines = [line for line in _lines(_needed(files, "merges.txt")) if line and not line.startswith("#version")]
    vocabulary, merges = files.json("vocab.json"), [line.partition(" ")[::2] for line in lines]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_level=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(_GPT2_WORDS)), decoders.ByteLevel()
    return tokenizer, vocabulary


def _needed(files: OwnFiles, name: str) -> Path:
    if file := files.find(name):
        return file
    raise ModelError(f"the tokenizer needs tokenizer.json or {name}")


def _lines(file: Path) -> list[str]:
    # `splitlines` would also split at characters that are tokens in some vocabularies.
    return read_text(file).removesuffix("\n").split("\n")


def aligner_of(tokenizer: "Tokenizer", compiled: "CompiledTokenizer") -> Aligner:
    model = orjson.loads(tokenizer.to_str())["model"]
    unknown = compiled.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    return Aligner(
        tokenizer=compiled,
        normalize=_normalizer(tokenizer),
        unknown_id=unknown,
        subword_prefix=model.get("continuing_subword_prefix") or "",
        word_suffix=model.get("end_of_word_suffix") or "",
        byte_level=bool(model.get("byte_level")),
        whole_words=model.get("type") == "WordLevel",
    )


def _normalizer(tokenizer: "Tokenizer") -> Callable[[str], bytes]:
    """The library cannot run a normaliser alone, but it can put one before a model whose tokens are the bytes."""
    from tokenizers import Tokenizer, models

    if tokenizer.normalizer is None:
        return str.encode
    to_bytes = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    to_bytes.normalizer = tokenizer.normalizer
    compiled = to_bytes.compile()
    # The aligner passes a few characters from the middle of a text, so steps that work on its ends must not see them.
    before, _, after = bytes(compiled.encode("|").ids).partition(b"|")
    return lambda text: bytes(compiled.encode(f"|{text}|").ids).removeprefix(before + b"|").removesuffix(b"|" + after)
