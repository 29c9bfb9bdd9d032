"""Small TensorFlow graphs, as text."""


def text_node(name, op, *inputs, **attributes):
    fields = [f'input: "{each}"' for each in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
    return f'node {{ name: "{name}" op: "{op}" device: "" {" ".join(fields)} }}\n'


X = text_node("x", "Placeholder", dtype="type: DT_FLOAT", shape="shape { dim { size: -1 } }")
GUARDED = "".join(
    [
        X,
        text_node("axis", "Const", value="tensor { dtype: DT_INT32 }"),
        text_node("zero", "Const", value="tensor { dtype: DT_FLOAT }"),
        text_node("least", "Min", "x", "axis"),
        text_node("fine", "GreaterEqual", "least", "zero"),
        text_node("switch", "Switch", "fine", "fine"),
        text_node("no", "Identity", "switch"),
        text_node("never", "Const", "^no", value="tensor { dtype: DT_BOOL }"),
        text_node("why", "Const", "^no", value='tensor { dtype: DT_STRING string_val: "x is negative" }'),
        text_node("check", "Assert", "never", "why"),
        text_node("checked", "Identity", "no", "^check"),
        text_node("done", "Merge", "checked", "switch:1"),
        text_node("y", "Sqrt", "x", "^done"),
    ]
)
"""The square root of x, behind an assertion that is guarded as TensorFlow 1 guards them."""
