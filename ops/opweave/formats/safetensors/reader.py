"""Builds the model that `config.json` names. Its inputs and outputs are named as in optimum's ONNX exports."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opweave.builder.builder import OPSET, Builder
from opweave.builder.op import op
from opweave.compiler.fold import RuntimeEvaluator
from opweave.errors import ModelError, UnknownTensorError
from opweave.formats import Selection, SourceModel, folders
from opweave.formats.json_file import read_json
from opweave.formats.safetensors import CONFIG_FILE, encoders, map_checkpoint
from opweave.formats.safetensors.layers import ACTIVATIONS, Checkpoint, first_token
from opweave.graph.ir import Value

Head = Callable[[Checkpoint, Value], dict[str, Value]]
"""From an encoder's last hidden state to the model's outputs, by name."""


def _bare(_: Checkpoint, hidden: Value) -> dict[str, Value]:
    return {"last_hidden_state": hidden}


def _token_classes(model: Checkpoint, hidden: Value) -> dict[str, Value]:
    return {"logits": model.linear("classifier", hidden)}


def _picture_classes(model: Checkpoint, hidden: Value) -> dict[str, Value]:
    return {"logits": model.linear("classifier", first_token(hidden))}


def _answer_span(model: Checkpoint, hidden: Value) -> dict[str, Value]:
    both = model.linear("qa_outputs", hidden, 2)
    return {f"{end}_logits": op.Gather(both, np.int64(index), axis=2) for index, end in enumerate(("start", "end"))}


def _text_heads(dense: str, activation: Callable[[Value], Value], classifier: str) -> dict[str, Head]:
    """The heads of a text encoder. The arguments describe its sequence classifier, the only head that varies."""

    def sequence_classes(model: Checkpoint, hidden: Value) -> dict[str, Value]:
        return {"logits": model.linear(classifier, activation(model.linear(dense, first_token(hidden))))}

    return {
        **dict.fromkeys(("Model", "ForMaskedLM", "ForPreTraining"), _bare),
        "ForSequenceClassification": sequence_classes,
        "ForTokenClassification": _token_classes,
        "ForQuestionAnswering": _answer_span,
    }


@dataclass(frozen=True)
class Architecture:
    """How to build one `model_type`: its encoder, and the heads that may follow it."""

    encoder: Callable[[Checkpoint], Value]
    prefix: str
    """What the names of the encoder's weights start with, in a model that has a head."""
    heads: Mapping[str, Head]
    """By the end of the model's class name."""


_ROBERTA_HEADS = _text_heads("classifier.dense", op.Tanh, "classifier.out_proj")
ARCHITECTURES = {
    "bert": Architecture(encoders.bert, "bert", _text_heads("pooler.dense", op.Tanh, "classifier")),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Architecture(encoders.roberta, "roberta", _ROBERTA_HEADS)),
    "distilbert": Architecture(encoders.distilbert, "distilbert", _text_heads("pre_classifier", op.Relu, "classifier")),
    "mpnet": Architecture(encoders.mpnet, "mpnet", _ROBERTA_HEADS),
    "vit": Architecture(encoders.vit, "vit", {"Model": _bare, "ForImageClassification": _picture_classes}),
}
_CLASS_STEM = r"(?i)^(bert|(xlm)?roberta|camembert|distilbert|mpnet|vit)"
# optimum cannot tell the task of a model in a folder by itself. These are its names, by the end of the class name.
_EXPORT_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForCTC": "automatic-speech-recognition",
}
# optimum takes timm's models only from the hub, and not from a folder.
_TIMM_EXPORT = """\
    import timm, torch  # and onnxscript must be installed
    model = timm.create_model({source}, pretrained=True).eval()
    torch.onnx.export(model, (torch.zeros(2, *model.pretrained_cfg["input_size"]),), {target},
                      input_names=["pixel_values"], output_names=["logits"], dynamic_shapes=[{{0: "batch_size"}}])"""


def read(file: Path, selection: Selection) -> SourceModel:
    if selection.signature is not None:
        raise ModelError(f"there is no signature '{selection.signature}'; a safetensors model has none")
    if not (config_file := folders.inside(file.with_name(CONFIG_FILE), file)).is_file():
        raise ModelError(f"{file} holds only weights, and needs the model's {CONFIG_FILE} beside it")
    config = read_json(config_file, {})
    if obstacle := _obstacle(config):
        raise ModelError(
            f"{file} {obstacle}. Export it as ONNX, and serve the folder:\n{_export_command(file, config)}"
        )
    architecture, opsets = ARCHITECTURES[config["model_type"]], {"": OPSET}
    builder = Builder(opsets, RuntimeEvaluator(opsets))
    model, graph = Checkpoint(builder, config, map_checkpoint(file), architecture.prefix), builder.graph
    hidden = architecture.encoder(model)
    outputs = architecture.heads[_head_name(config)](model, hidden)
    builder.close()
    known = {"last_hidden_state": hidden} | outputs
    for name in outputs if selection.outputs is None else selection.outputs:
        if name not in known:
            raise UnknownTensorError(name, f"; it has {', '.join(known)}")
        value = known[name]
        # ONNX's shape inference loses the names of sizes. The only free ones are the batch's and the length's.
        sizes = zip(value.shape or (), (encoders.BATCH, encoders.LENGTH, None), strict=False)
        value.name, value.shape = name, tuple(size or free for size, free in sizes)
        graph.outputs.append(value)
    return SourceModel(graph, opsets)


def _class_name(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or ["Model"])[0])


def _head_name(config: Mapping[str, Any]) -> str:
    return re.sub(_CLASS_STEM, "", _class_name(config))


def _obstacle(config: Mapping[str, Any]) -> str:
    """Why the model is not one that is built here, if so."""
    kind = config.get("model_type")
    if "architecture" in config and not kind:
        return "is a timm model, which opweave does not read from safetensors"
    if kind not in ARCHITECTURES:
        what = f"a model of type '{kind}'" if kind else f"a model whose {CONFIG_FILE} has no model_type"
        return f"is {what}, and from safetensors opweave reads only {', '.join(ARCHITECTURES)}"
    if _head_name(config) not in ARCHITECTURES[kind].heads:
        return f"is a {_class_name(config)}, whose head opweave does not read from safetensors"
    if config.get("auto_map"):
        return "is defined by Python code of its own (auto_map), which opweave does not run"
    if (positions := config.get("position_embedding_type") or "absolute") != "absolute":
        return f"has {positions} position embeddings, which opweave does not read from safetensors"
    if (activation := encoders.activation_name(config)) not in ACTIVATIONS:
        return f"has the activation '{activation}', which opweave does not read from safetensors"
    if setting := next((key for key in ("is_decoder", "quantization_config") if config.get(key)), None):
        return f"sets {setting}, which opweave does not read from safetensors"
    return ""


def _export_command(file: Path, config: Mapping[str, Any]) -> str:
    folder = file.parent.absolute()
    # timm's configs have `architecture` where those of transformers have `architectures`.
    if "architecture" in config and "model_type" not in config:
        return _TIMM_EXPORT.format(source=repr(f"local-dir:{folder}"), target=repr(str(folder / "model.onnx")))
    task = next((task for end, task in _EXPORT_TASKS.items() if _class_name(config).endswith(end)), None)
    words = ["optimum-cli", "export", "onnx", "--model", str(folder), "--task", task or "feature-extraction"]
    words += ["--library-name", "transformers", str(folder / "onnx")]
    # DETR and its relatives take their backbone from timm by default, and optimum does not install it.
    timm = " timm" if config.get("use_timm_backbone", "backbone" in config) else ""
    return f"    pip install optimum-onnx onnxruntime{timm}\n    {shlex.join(words)}"
