"""Writes the files of `model.py` models."""

import textwrap

HEADER = (
    "import asyncio, json, os, threading, time\nimport numpy as np\nimport triton_python_backend_utils as pb_utils\n"
)


def tensors(side, **types):
    return "".join(f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: [-1] }}\n' for name, kind in types.items())


def python_model(name, config, code):
    return {
        f"{name}/config.pbtxt": f'backend: "python"\n{config}',
        f"{name}/1/model.py": HEADER + textwrap.dedent(code),
    }


def ensemble(name, config, *steps):
    def mapping(kind, pairs):
        return " ".join(f'{kind} {{ key: "{key}" value: "{value}" }}' for key, value in pairs.items())

    lines = "\n".join(
        f'step {{ model_name: "{model}" model_version: -1 {mapping("input_map", i)} {mapping("output_map", o)} }}'
        for model, i, o in steps
    )
    return {f"{name}/config.pbtxt": f'platform: "ensemble"\n{config}ensemble_scheduling {{\n{lines}\n}}'}


X_TO_Y = tensors("input", x="FP32") + tensors("output", y="FP32")
