"""Variables, tables and assets in TensorFlow 1 and 2, and the signatures that TF Serving's clients call."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from .common import example, floats, signatures

v1, lookup = tf.compat.v1, tf.lookup
KEYS = ["cat", "", "bird", "émeu", "dog"]
EXAMPLES = [example(x=[1.0], colour=["red"], tags=["cat", "dog"], age=[31]), example(x=[-2.0], colour=["teal"])]


def vocabulary():
    file = Path(tempfile.mkdtemp(), "words.txt")
    file.write_text("cat\ndog\némeu\n")
    return str(file)


def tables(folder):
    owner, pairs = tf.Module(), (tf.constant(["cat", "dog"]), tf.constant([4, 5], tf.int64))
    lines = lookup.TextFileInitializer(vocabulary(), tf.string, -2, tf.int64, -1)
    owner.tables = {
        "static": lookup.StaticHashTable(lookup.KeyValueTensorInitializer(*pairs), -1),
        "file": lookup.StaticVocabularyTable(lines, 3),
        "mutable": lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
        "dense": lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "<empty>", "<gone>", 8),
    }
    owner.tables["mutable"].insert(*pairs)
    owner.tables["dense"].insert(*pairs)
    owner.asset = tf.saved_model.Asset(vocabulary())
    cases = {name: (lambda x, t=table: [t.lookup(x), t.size()], KEYS) for name, table in owner.tables.items()}
    cases["in_loop"] = lambda x: tf.map_fn(owner.tables["static"].lookup, x, fn_output_signature=tf.int64), KEYS
    cases["labels"] = lambda x: tf.gather(tf.strings.split(tf.io.read_file(owner.asset)), x), [2, 0]
    return signatures(cases, owner)(folder)


def module(folder):
    """Its signatures `bump`, `write`, `read` and `python` must be refused."""
    owner = tf.Module()
    owner.w, owner.names = tf.Variable(floats(3, 2)), tf.Variable(["left", "right"])
    rows, text = tf.TensorSpec([None, 3], tf.float32, "x"), tf.TensorSpec([], tf.string, "path")

    functions = {
        "serving_default": (
            lambda x: {"scores": x @ owner.w, "name": tf.gather(owner.names, tf.argmax(x @ owner.w, 1))},
            rows,
        ),
        "negated": (lambda x: {"scores": -(x @ owner.w)}, rows),
        "lengths": (lambda text: {"length": tf.strings.length(text)}, tf.TensorSpec([None], tf.string, "text")),
        "any_rank": (lambda x: {"y": x * owner.w[0, 0]}, tf.TensorSpec(None, tf.float32, "x")),
        "bump": (lambda x: {"y": owner.w.assign_add(tf.ones([3, 2]))}, rows),
        "write": (lambda path: [tf.io.write_file(path, "a"), {"y": path}][1], text),
        "read": (lambda path: {"y": tf.io.read_file(path)}, text),
        "python": (lambda x: {"y": tf.py_function(abs, [x], tf.float32)}, rows),
    }
    concrete = {
        name: tf.function(f, autograph=False).get_concrete_function(*specs) for name, (f, *specs) in functions.items()
    }
    tf.saved_model.save(owner, folder, concrete)
    x = {"x": np.float32([[1, 2, 3], [-3, 0, 1]])}
    return {"serving_default": x, "negated": x, "any_rank": x, "lengths": {"text": KEYS}}


def session_model(folder, build):
    with v1.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        definitions = build()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(folder)
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(
            session, ["serve"], definitions, assets, main_op=v1.tables_initializer(), strip_default_attrs=True
        )
        builder.save()


def half_plus_two(folder):
    """y = x / 2 + 2, with signatures of all three kinds and none that is the default."""

    def build():
        serialized = v1.placeholder(tf.string, name="examples")
        x = tf.identity(tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"])
        y = x * v1.Variable(0.5, use_resource=False) + v1.Variable(2.0, use_resource=False)
        classes = tf.tile([["up", "down"]], [tf.shape(x)[0], 1])
        return {
            "predict": v1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "regress": v1.saved_model.regression_signature_def(serialized, y),
            "classify": v1.saved_model.classification_signature_def(serialized, classes, tf.concat([y, -y], 1)),
        }

    session_model(folder, build)
    return {"predict": {"x": floats(3, 1)}, "regress": {"inputs": EXAMPLES}, "classify": {"inputs": EXAMPLES}}


def columns(folder):
    """The graph that an Estimator makes of feature columns."""

    def build():
        c, serialized = tf.feature_column, v1.placeholder(tf.string, [None])
        colour = c.categorical_column_with_vocabulary_list("colour", ["red", "blue"], num_oov_buckets=2)
        tags = c.categorical_column_with_vocabulary_file("tags", vocabulary())
        age = c.bucketized_column(c.numeric_column("age", dtype=tf.int64, default_value=0), [18, 40])
        deep = [c.numeric_column("x"), c.indicator_column(colour), c.embedding_column(tags, 2), age]
        wide = [c.crossed_column([age, "colour"], 10), colour]
        features = tf.io.parse_example(serialized, c.make_parse_example_spec(deep + wide))
        with v1.variable_scope("deep", partitioner=v1.fixed_size_partitioner(2)):
            hidden = v1.feature_column.input_layer(features, deep)
        scores = tf.concat([hidden, v1.feature_column.linear_model(features, wide, 2)], 1)
        classes = tf.tile(tf.as_string(tf.range(scores.shape[1]))[None], [tf.shape(scores)[0], 1])
        return {"serving_default": v1.saved_model.classification_signature_def(serialized, classes, scores)}

    session_model(folder, build)
    return {"serving_default": {"inputs": EXAMPLES}}


def v1_control_flow(folder):
    def build():
        x, at = v1.placeholder(tf.float32, [None, 2]), v1.placeholder(tf.int32, [3])
        w, training = v1.Variable(floats(2, 2), use_resource=False), v1.placeholder_with_default(False, [])
        dropped = tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x)
        outputs = {"rows": tf.map_fn(lambda row: tf.linalg.matvec(w, row), dropped)}
        for n in range(3):
            outputs[f"case{n}"] = tf.switch_case(at[n], [lambda: x @ w, lambda: -x, lambda: x + 1, lambda: x * x])
        return {"serving_default": v1.saved_model.predict_signature_def({"x": x, "at": at}, outputs)}

    v1.disable_control_flow_v2()
    session_model(folder, build)
    v1.enable_control_flow_v2()
    return {"serving_default": {"x": floats(3, 2), "at": np.int32([0, 2, -5])}}


MODELS = {save.__name__: save for save in (tables, module, half_plus_two, columns, v1_control_flow)}
