"""Prints docs/reference/formats/ops.md from the op registry."""

from collections import defaultdict

from opweave.builder.registry import all_ops

PLACES = {"onnxruntime": "onnxruntime", "c": "C", "numpy": "NumPy", "refused": "Refused"}
INTRODUCTION = """# Ops

This page lists the ops of other frameworks that opweave runs, by domain. `make docs` generates it from the code. Every
standard op that onnxruntime has works too, and is not listed. You can add a missing op as
[a plugin](../python.md#your-own-ops).

An op under onnxruntime is translated to standard ONNX ops, and one under C or NumPy runs as a kernel of opweave's own.
Some of the former use a kernel for certain types or attributes, and `opweave inspect` shows what a model really does.
"""


def table() -> str:
    domains: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (domain, name), op in all_ops().items():
        domains[domain][op.runs].append(f"`{name}`")
    lines = [INTRODUCTION]
    for domain, ops in domains.items():
        lines += [f"## {domain}", "", "| Runs in | Count | Ops |", "| --- | --- | --- |"]
        lines += [
            f"| {place} | {len(ops[runs])} | {', '.join(ops[runs])} |" for runs, place in PLACES.items() if runs in ops
        ]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(), end="")
