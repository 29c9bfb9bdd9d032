"""Whether a model takes text, and which task it has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from opweave import ModelError, TensorSpec
from opweave_server.config.own_files import OwnFiles, id2label
from opweave_server.config.spec import ModelSpec
from opweave_server.config.text import modules
from opweave_server.config.text.encoder import read_encoder
from opweave_server.config.text.tokenizer_files import has_tokenizer
from opweave_server.tasks.scores import default_activation
from opweave_server.tasks.task import Task, UnknownTask
from opweave_server.tasks.text.answers import ANSWER_OUTPUTS, Answerer
from opweave_server.tasks.text.classification import Classifier
from opweave_server.tasks.text.embedding import Embedder, Head
from opweave_server.tasks.text.encoder import IDS, MASK, TYPES, Encoder
from opweave_server.tasks.text.entities import EntityFinder
from opweave_server.tasks.text.pooling import POOLING_MODES
from opweave_server.tasks.text.task import EMBEDDING, TEXT, TEXT_PAIR, OpenTextTask, TextTask

TEXT_PARAMETERS = tuple(f"text_{key}" for key in ("task", "max_tokens", "pooling", "normalize", "token_ids"))
_TOKEN_INPUTS = (IDS, MASK, TYPES)
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUTS = (EMBEDDING, "sentence_embedding")
_BY_ARCHITECTURE = {
    "ForSequenceClassification": Classifier.name,
    "ForTokenClassification": EntityFinder.name,
    "ForQuestionAnswering": Answerer.name,
}
_TASKS = (Embedder.name, *_BY_ARCHITECTURE.values())


@dataclass(frozen=True)
class _Parameters:
    """The `text_` parameters. Each is None where it is not set."""

    task: str | None
    most_tokens: int | None
    pooling: str | None
    normalize: bool | None
    takes_ids: bool

    @classmethod
    def of(cls, config: ModelSpec) -> "_Parameters":
        def choice(key: str, words: Sequence[str]) -> str | None:
            return config.choice(key, words) if config.parameter(key) else None

        most = config.parameter("text_max_tokens").strip()
        if most and not (most.isdecimal() and len(most) < 10 and int(most)):
            raise config.parameter_error("text_max_tokens", f"is '{most}', not a number of tokens")
        normalize = choice("text_normalize", ["true", "false"])
        return cls(
            choice("text_task", _TASKS),
            int(most) if most else None,
            choice("text_pooling", [*POOLING_MODES, "none"]),
            None if normalize is None else normalize == "true",
            choice("text_token_ids", ["true", "false"]) == "true",
        )


def text_task(
    config: ModelSpec, files: OwnFiles, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Task | None:
    """The model's text task, if it takes text. Incomplete files give an UnknownTask, and a bad parameter raises."""
    parameters, given = _Parameters.of(config), [key for key in TEXT_PARAMETERS if config.parameter(key)]
    tokens = sorted((spec for spec in inputs if spec.name in _TOKEN_INPUTS), key=lambda spec: spec.name != IDS)
    if problem := _obstacle(config, inputs, tokens):
        if given:
            raise config.parameter_error(given[0], problem)
        return None
    task: Task
    try:
        if not has_tokenizer(files):
            if not (given or files.find("config.json")):
                return None
            raise ModelError("text needs a tokenizer.json beside the model")
        encoder = replace(read_encoder(files, tokens, parameters.most_tokens), takes_ids=parameters.takes_ids)
    except ModelError as error:
        if given:
            raise config.parameter_error(given[0], f"cannot be honoured: {error}") from None
        task = UnknownTask(str(error), TextTask.unlisted_inputs)
    else:
        try:
            task = _task(files, encoder, outputs, parameters)
        except ModelError as error:
            if parameters.task or parameters.pooling not in (None, "none"):
                key = "text_task" if parameters.task else "text_pooling"
                raise config.parameter_error(key, f"cannot be honoured: {error}") from None
            names = {spec.name for spec in outputs}
            embeds = names.isdisjoint(_POOLED_OUTPUTS) and not names.isdisjoint(_TOKEN_OUTPUTS)
            task = OpenTextTask(encoder, str(error), embeds and parameters.pooling != "none")
    with suppress(ModelError):
        if (model := files.json("config.json")).get("id2label") and _architecture_task(files):
            logits = _output(outputs, ["logits"], 2)
            task.labels = {logits.name: id2label(model, _last_size(logits))}
    return task


def _obstacle(config: ModelSpec, inputs: Sequence[TensorSpec], tokens: Sequence[TensorSpec]) -> str | None:
    others = [spec for spec in inputs if spec not in tokens and (not spec.optional or spec.name in (TEXT, TEXT_PAIR))]
    if not tokens or tokens[0].name != IDS or others or not _has_rank(tokens[0], 2):
        return f"needs a model that takes {IDS} [texts, tokens], and nothing but {', '.join(_TOKEN_INPUTS)}"
    return "does not go with sequence_batching" if config.sequences else None


def _architecture_task(files: OwnFiles) -> str | None:
    names = files.json("config.json").get("architectures")
    names = list(map(str, names)) if isinstance(names, list) else []
    return next((task for name in names for ending, task in _BY_ARCHITECTURE.items() if name.endswith(ending)), None)


def _task(files: OwnFiles, encoder: Encoder, outputs: Sequence[TensorSpec], parameters: _Parameters) -> TextTask:
    names = {spec.name for spec in outputs}
    # An export may have left out the head that config.json names.
    headless = names.isdisjoint(["logits", *ANSWER_OUTPUTS]) and not names.isdisjoint(_TOKEN_OUTPUTS + _POOLED_OUTPUTS)
    name = parameters.task
    if not name and (headless or parameters.pooling not in (None, "none")):
        name = Embedder.name
    name = name or _architecture_task(files) or (Answerer.name if names.issuperset(ANSWER_OUTPUTS) else None)
    if name == Embedder.name or (not name and files.find("modules.json")):
        return Embedder(encoder, _head(files, outputs, parameters))
    if not name:
        raise ModelError(f"no file names the model's task; set the parameter text_task to one of {', '.join(_TASKS)}")
    if name == Answerer.name:
        if not names.issuperset(ANSWER_OUTPUTS):
            raise ModelError(f"{name} needs the outputs {' and '.join(ANSWER_OUTPUTS)}")
        return Answerer(encoder)
    if not parameters.task and (after := modules.read_modules(files)):
        raise ModelError(f"modules.json has {after[0].kind} after a classifier; set the parameter text_task to skip it")
    model, logits = files.json("config.json"), _output(outputs, ["logits"], 2 if name == Classifier.name else 3)
    if not (classes := id2label(model, _last_size(logits))):
        raise ModelError(f"neither output '{logits.name}' nor id2label in config.json gives the number of classes")
    if name == EntityFinder.name:
        return EntityFinder(encoder, logits.name, classes)
    activation = default_activation(model, len(classes))
    return Classifier(encoder, logits.name, classes, activation, len(classes) == 1 and modules.is_cross_encoder(files))


def _head(files: OwnFiles, outputs: Sequence[TensorSpec], parameters: _Parameters) -> Head:
    pooled = next((spec for spec in outputs if spec.name in _POOLED_OUTPUTS and _has_rank(spec, 2)), None)
    modes = [parameters.pooling] if parameters.pooling and parameters.pooling != "none" else []
    listed = modules.read_modules(files)
    if pooled and not modes:
        # Such an export holds every module. Normalising once more only matters after `dimensions`.
        normalize = bool(listed and listed[-1].kind == "Normalize")
        head = Head(output=pooled.name, width=_last_size(pooled), normalize=normalize)
        if listed and not modules.pools_prompt(files, listed):
            # The export's own pooling cannot know where a prompt ends.
            head = modules.read_head(files, listed, _token_head(outputs, modes))
    elif parameters.pooling == "none":
        raise ModelError("there is no embedding, because the parameter text_pooling is none")
    elif listed is not None:
        head = modules.read_head(files, listed, _token_head(outputs, modes))
    elif modes:
        head = replace(_token_head(outputs, modes), normalize=True)
    else:
        raise ModelError(
            "no file says how the model's token vectors are pooled. Add its modules.json, or set the parameter "
            f"text_pooling to what it was trained with ({', '.join(POOLING_MODES)}), and text_normalize to false "
            "if its vectors are not to have length 1"
        )
    if head.modes and any(spec.name == EMBEDDING for spec in outputs):
        raise ModelError(f"pooling gives the output '{EMBEDDING}', and the model has one of that name")
    head = head if parameters.normalize is None else replace(head, normalize=parameters.normalize)
    return modules.with_model_settings(files, head)


def _token_head(outputs: Sequence[TensorSpec], modes: Sequence[str]) -> Head:
    vectors = _output(outputs, _TOKEN_OUTPUTS, 3)
    return Head(output=vectors.name, modes=modes, width=_last_size(vectors))


def _output(outputs: Sequence[TensorSpec], usual_names: Sequence[str], rank: int) -> TensorSpec:
    """The floating-point output of this rank that has a usual name, or else the only one."""
    fitting = [spec for spec in outputs if spec.dtype is not None and spec.dtype.kind == "f" and _has_rank(spec, rank)]
    chosen = [spec for spec in fitting if spec.name in usual_names][:1] or fitting
    if len(chosen) != 1:
        raise ModelError(
            f"the task needs one floating-point output of rank {rank}, and the model has {len(chosen)}"
            + ("; list the right one under `output` in config.pbtxt" if chosen else "")
        )
    return chosen[0]


def _has_rank(spec: TensorSpec, rank: int) -> bool:
    return spec.shape is None or len(spec.shape) == rank


def _last_size(spec: TensorSpec) -> int | None:
    return spec.shape[-1] if spec.shape else None
