"""Files that TensorFlow and SameDiff save and opweave does not serve, each with the way to one that it does."""

import re
from pathlib import Path

from opweave.errors import ModelError

UNFROZEN = """Freeze it with its checkpoint, and serve model.graphdef:
    import tensorflow.compat.v1 as tf
    with tf.Session(graph=tf.Graph()) as session:
        tf.train.import_meta_graph("CHECKPOINT.meta").restore(session, "CHECKPOINT")
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["OUTPUT"])
    tf.io.write_graph(frozen, ".", "model.graphdef", as_text=False)"""
SAMEDIFF_ARCHIVE = (
    "is a SameDiff .sdz or .sdnb archive. Load it in Java, save it with"
    ' `sameDiff.asFlatFile(new File("model.fb"))`, and serve that file'
)
_ARCHIVE_START = rb"(?s)SDNB|PK\x03\x04.{26}model\.(sdnb|shard\d)"


def refuse_unservable(file: Path, head: bytes) -> None:
    if re.match(_ARCHIVE_START, head) or (file.suffix.lower() == ".sdz" and head.startswith(b"PK")):
        raise ModelError(f"{file} {SAMEDIFF_ARCHIVE}")
