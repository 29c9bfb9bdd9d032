"""SavedModels: TensorFlow's recorded answers, the ways that they are stored, and what is refused."""

import shutil
import struct

import cramjam
import google_crc32c
import numpy as np
import pytest
from google.protobuf import text_format

import opweave
from opweave import formats
from opweave.formats.savedmodel import schema
from opweave.formats.savedmodel.leveldb import read_table
from opweave.formats.savedmodel.signatures import read_signatures
from opweave.loading import load_with
from opweave.runtime.session import Settings
from tests.support.models import assert_same
from tests.support.saved_models import CALLS, unpack

# TensorFlow decodes a JPEG with a faster and rougher transform than Pillow's.
TOLERANCES = {"jpeg": 4, "jpeg_window": 4, "jpeg_again": 4, "mfcc": 1e-3, "mel": 1e-3}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("saved"))


def check(model, name, signature="serving_default"):
    feeds, wanted = CALLS[name, signature]
    answers = model.run(feeds)
    assert answers.keys() == wanted.keys()
    for key, want in wanted.items():
        try:
            assert_same(answers[key], want, 1e-4, TOLERANCES.get(signature, 2e-5))
        except AssertionError as error:
            raise AssertionError(f"output {key}: {error}") from None


@pytest.mark.parametrize(("name", "signature"), CALLS)
def test_a_signature_agrees_with_tensorflow(models, name, signature):
    check(opweave.load(models / name / "1", signature=signature, threads=1), name, signature)


@pytest.fixture
def copy_of(models, tmp_path):
    return lambda name: shutil.copytree(models / name / "1", tmp_path / name)


def edit_graph(folder, old, new):
    file = folder / "saved_model.pb"
    text = text_format.MessageToString(schema.SavedModel.FromString(file.read_bytes()))
    assert old in text
    file.write_bytes(text_format.Parse(text.replace(old, new), schema.SavedModel()).SerializeToString())


def test_the_text_form_and_tritons_folder(copy_of, tmp_path):
    folder = copy_of("columns").rename(tmp_path / "model.savedmodel")
    text = text_format.MessageToString(schema.SavedModel.FromString((folder / "saved_model.pb").read_bytes()))
    (folder / "saved_model.pb").unlink()
    (folder / "saved_model.pbtxt").write_text("\ufeff" + text, newline="\r\n")
    (folder / "assets/words.txt").write_text("cat\ndog\némeu", newline="\r\n")
    check(opweave.load(tmp_path), "columns")


def test_the_fields_of_its_graph_in_another_order(copy_of):
    """Some versions of TensorFlow do not write the description first."""
    file = copy_of("columns") / "saved_model.pb"
    (graph,) = schema.SavedModel.FromString(file.read_bytes()).meta_graphs
    description = type(graph)(meta_info_def=graph.meta_info_def).SerializeToString()
    graph.ClearField("meta_info_def")
    content = graph.SerializeToString() + description
    file.write_bytes(b"\x08\x01\x12" + varint(len(content)) + content)
    check(opweave.load(file.parent), "columns")


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def snappy_block(entries):
    """A LevelDB block with no shared prefixes, and its trailer."""
    plain = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in entries)
    stored = bytes(cramjam.snappy.compress_raw(plain + struct.pack("<II", 0, 1))) + b"\1"
    crc = google_crc32c.value(stored)
    return stored + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def test_an_index_compressed_with_snappy(copy_of):
    index = copy_of("columns") / "variables/variables.index"
    data = snappy_block(read_table(index.read_bytes()).items())
    pointers = snappy_block([(b"\xff", b"\0" + varint(len(data) - 5))])
    footer = (b"\0\0" + varint(len(data)) + varint(len(pointers) - 5)).ljust(40, b"\0")
    index.write_bytes(data + pointers + footer + struct.pack("<Q", 0xDB4775248B80FB57))
    check(opweave.load(index.parents[1]), "columns")


def test_it_lists_its_files(models):
    file = models / "columns/1/saved_model.pb"
    assert sorted(formats.identify(file).files(file)) == sorted(filter(lambda p: p.is_file(), file.parent.rglob("*")))


@pytest.mark.parametrize("name", ["columns", "keras3_text", "keras2_tabular"])
def test_a_plan_with_tables_is_cached(models, tmp_path, name):
    for _ in range(2):
        model = load_with(models / name / "1", formats.Selection(), Settings(plan_cache=tmp_path))
        check(model, name)
    assert len(list(tmp_path.glob("*.plan"))) == 1, model.report.notes


@pytest.mark.parametrize("name", ["keras3_encoders", "keras2_attention", "keras3_pictures"])
def test_usual_models_are_proved_to_batch(models, name):
    assert opweave.load(models / name / "1").report.traits.proof.stop is None


def test_signatures_that_compute_the_same_are_grouped(models):
    def groups(name):
        return list(map(list, read_signatures(models / name / "1/saved_model.pb")))

    assert groups("keras3_recurrent") == [["serve", "serving_default"]]
    assert groups("half_plus_two") == [["classify"], ["predict"], ["regress"]]
    assert {len(group) for name in ("module", "tables", "strings") for group in groups(name)} == {1}


@pytest.mark.parametrize(
    ("name", "signature", "cause"),
    [
        ("module", "bump", "AssignAddVariableOp.* writes to a variable"),
        ("module", "write", "WriteFile.* writes files"),
        ("module", "read", "ReadFile.* not one of the model's assets"),
        ("module", "python", "EagerPyFunc.* runs Python"),
        ("module", "absent", "no signature 'absent'; pick one of 'any_rank', 'bump'"),
        ("half_plus_two", None, "no signature 'serving_default'; pick one of 'classify', 'predict', 'regress'"),
    ],
)
def test_signatures_that_are_refused(models, name, signature, cause):
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(models / name / "1", signature=signature)


def flipped(content):
    return bytes([content[0] ^ 1]) + content[1:]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("variables/*.data-*", lambda content: content[:-1], r"data-00000-of-00001 is truncated: it has \d+ bytes"),
        ("variables/*.data-*", flipped, "data-00000-of-00001 is damaged: .* wrong checksum"),
        ("variables/*.data-*", None, "cannot read .*data-00000-of-00001: No such file"),
        ("variables/*.index", lambda content: content[:-1], "variables.index is truncated or damaged"),
        ("variables/*.index", flipped, "variables.index is truncated or damaged: .* wrong checksum"),
        ("variables/*.index", None, "is a variable and variables/variables.index is missing"),
        ("assets/*", lambda content: content[:4], "words.txt is truncated: it has 1 lines"),
        ("assets/*", None, "cannot read .*words.txt: No such file"),
        ("*.pb", lambda content: content[:-9], "saved_model.pb is truncated or damaged"),
    ],
)
def test_damage_is_one_clear_error(copy_of, name, damage, cause):
    (file,) = (folder := copy_of("columns")).glob(name)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(folder)


@pytest.mark.parametrize("name", ["assets/words.txt", "variables/variables.data-00000-of-00001"])
def test_a_link_out_of_the_folder_is_refused(copy_of, tmp_path, name):
    file = copy_of("columns") / name
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    with pytest.raises(opweave.ModelError, match="leads outside"):
        opweave.load(tmp_path / "columns")


def test_an_asset_named_outside_the_folder_is_refused(copy_of):
    edit_graph(folder := copy_of("tables"), 'filename: "words.txt"', 'filename: "../../words.txt"')
    with pytest.raises(opweave.ModelError, match="outside the model's folder"):
        opweave.load(folder, signature="file")


@pytest.mark.parametrize(
    ("name", "signature", "x", "cause"),
    [
        ("strings", "example", [b"\xff\xff"], "not a serialised tf.train.Example"),
        ("strings", "example", [b""], "'n' is required"),
        ("pictures", "any_format", [b"GIF89a"], "not a picture"),
        ("pictures", "jpeg", CALLS["pictures", "jpeg"][0]["x0"].item()[:-60], "truncated"),
        ("sounds", "wav", b"RIFF", "not a WAV file"),
        ("numbers", "checks", -np.ones((3, 4), np.float32), "x >= 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_the_callers_error(models, name, signature, x, cause):
    with pytest.raises(opweave.InputError, match=cause):
        opweave.load(models / name / "1", signature=signature).run({"x0": x})


def test_text_that_looks_like_escaped_bytes_is_kept(models):
    texts = ["\U0010ffffé", "plain"]
    answers = opweave.load(models / "strings/1", signature="binary_moves").run({"x0": texts})
    assert answers["y00"].tolist() == texts[::-1]
