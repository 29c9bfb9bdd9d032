"""Inputs that arrive as camera frames, or as JPEG and PNG files."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from scripts import build_digit_picture
from scripts.build_digits import held_out_split
from tests.support import ovx
from tests.support.models import assert_same, save_text
from tests.support.pictures import noise, saved
from tests.support.server import ROOT, Server, parameters

MEAN, SCALE = np.float32([10, 20, 30]), np.float32([1 / 2, 1 / 4, 1 / 8])
NORMALISED = {"image_mean": "10, 20, 30", "image_scale": "1/2,0.25,1/8"}
MODELS = {
    "picture": ("float[n, 3, 6, 8]", {"image_format": "Picture", **NORMALISED}),
    "bgr_nhwc": (
        "float[n, h, w, 3]",
        {"image_format": "rgb", "image_channels": "bgr", "image_size": "8x6", **NORMALISED},
    ),
    "nv12": ("uint8[n, 3, 6, 8]", {"image_format": "nv12", "image_range": "full", "image_crop": "4,2,8,6"}),
    "luma": ("float[1, 6, 8]", {"image_format": "yuyv", "batching": "off"}),
    "freed": ("float[1, 6, 8]", {"image_format": "yuyv", "batching": "on"}),
    "from_gray": ("float[3, 6, 8]", {"image_format": "gray"}),
}
MISTAKES = {
    "image_format is 'tiff', not picture, gray": {"image_format": "tiff"},
    "image_input needs image_format": {"image_input": "x"},
    "image_range needs an image_format of YUV": {"image_format": "rgb", "image_range": "full"},
    "image_head is ssd, but the outputs are not": {"image_format": "rgb", "image_head": "ssd"},
    "image_mean is '1,2', not 1 or 3 numbers": {"image_format": "rgb", "image_mean": "1,2"},
    "image_size gives images of [3, 5, 5]": {"image_format": "rgb", "image_size": "5x5"},
    "image_input must name some of 'x'": {"image_format": "rgb", "image_input": "photo"},
    "is empty or negative": {"image_format": "rgb", "image_crop": "0,0,0,4"},
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    mistaken = {f"bad{index}": ("float[n, 3, 6, 8]", given) for index, given in enumerate(MISTAKES.values())}
    for name, (kind, given) in (MODELS | mistaken).items():
        save_text(root / name / "model.onnx", f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
        (root / name / "config.pbtxt").write_text(parameters(**given))
    save_text(root / "waiting/model.onnx", "g (float[n, 4] x) => (float[n, 4] y) { y = Identity(x) }")
    config = """max_batch_size: 8
        input { name: "x" data_type: TYPE_STRING dims: [1] }
        dynamic_batching { preferred_batch_size: [3] max_queue_delay_microseconds: 20000000 }"""
    (root / "waiting/config.pbtxt").write_text(config + parameters(image_format="picture", image_size="2x2"))
    x, y = ovx.Tensor(np.int8, (1, 3, 6, 8), scale=0.5), ovx.Tensor(np.int8, (1, 3, 6, 8), scale=0.5)
    ovx.save_export(root / "export/1", [x], [y], [ovx.Op("RELU", [x], [y])])
    (root / "export/config.pbtxt").write_text(parameters(image_format="bgra", image_mean="100"))
    with Server(root) as server:
        yield server


def as_tensor(*files):
    return np.array(files, object)


def levels_of(planar):
    return planar.transpose(0, 2, 3, 1) / SCALE + MEAN


def test_pictures_of_different_sizes_agree_with_opencv(images, transport):
    pictures = [noise(6, 8, 3), noise(31, 50, 3), noise(3, 5, 3)]
    y = images.infer(transport, "picture", {"x": as_tensor(*map(saved, pictures))})["y"]
    assert_same(levels_of(y), np.float32([cv2.resize(each, (8, 6)) for each in pictures]), atol=1)


def test_exif_rotation_is_honoured(images):
    upright, exif = np.uint8(np.mgrid[:6, :8, :3].sum(axis=0) * 15), Image.Exif()
    exif[0x0112] = 6
    file = saved(np.rot90(upright).copy(), "JPEG", exif=exif, quality=100, subsampling=0)
    assert_same(levels_of(images.infer("http", "picture", {"x": as_tensor(file)})["y"])[0], np.float32(upright), atol=3)


def test_other_kinds_of_png_give_the_same_colours(images):
    gray = noise(6, 8)
    kinds = [
        gray,
        gray.astype(np.uint16) * 257,
        np.dstack([gray] * 3 + [gray | 255]),
        Image.fromarray(gray).convert("P"),
    ]
    y = images.infer("grpc", "picture", {"x": as_tensor(*map(saved, kinds))[:, None]})["y"]
    assert_same(levels_of(y), np.float32([np.dstack([gray] * 3)] * 4))


def test_a_picture_as_base64_in_v2_json(images):
    pixels = noise(6, 8, 3)
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(saved(pixels)).decode()]}
    (y,) = images.post("/v2/models/picture/infer", {"inputs": [tensor]}).json["outputs"]
    assert_same(levels_of(np.float32(y["data"]).reshape(y["shape"]))[0], np.float32(pixels))


def test_pictures_of_different_sizes_share_a_batch(images):
    def ask(side):
        return images.infer("grpc", "waiting", {"x": as_tensor(saved(np.full((side, side + 1), side, np.uint8)))})["y"]

    with ThreadPoolExecutor(3) as pool:
        assert [y.tolist() for y in pool.map(ask, (5, 9, 20))] == [[[side] * 4] for side in (5, 9, 20)]
    assert images.statistics("waiting")["execution_count"] == 1


def test_raw_frames(images, transport):
    def answer(model, frame, name="x"):
        (y,) = images.infer(transport, model, {name: frame}).values()
        return y

    rgb = noise(2, 6, 8, 3)
    assert_same(answer("bgr_nhwc", rgb), (rgb[..., ::-1] - MEAN) * SCALE)
    yuyv, gray, bgra = noise(1, 6, 8, 2), noise(1, 6, 8), noise(1, 6, 8, 4)
    assert_same(answer("luma", yuyv), np.float32(yuyv[..., 0]))
    assert_same(answer("freed", pair := noise(2, 6, 8, 2)), np.float32(pair[..., 0]))
    assert_same(answer("from_gray", gray), np.float32([gray[0]] * 3))
    steps = np.clip((bgra[..., 2::-1] - 100.0) * 2, 0, 127).astype(np.int8)
    assert_same(answer("export", bgra, "input0"), steps.transpose(0, 3, 1, 2))
    frame = noise(1, 15, 16)
    u, v = (frame[0, 10:, at::2].repeat(2, 0).repeat(2, 1) - 128.0 for at in (0, 1))
    colours = frame[0, :10] + np.array([1.4065 * v, -0.3455 * u - 0.7169 * v, 1.779 * u])
    assert_same(answer("nv12", frame), np.uint8(np.rint(colours).clip(0, 255))[None, :, 2:8, 4:12])


def test_metadata_says_what_to_send(images):
    assert images.get("/v2/models/picture").json["inputs"] == [{"name": "x", "datatype": "BYTES", "shape": [-1]}]
    assert images.get("/v2/models/bgr_nhwc").json["inputs"][0]["shape"] == [-1, -1, -1, 3]


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    plain = saved(noise(2, 2))
    return plain[:12] + header + struct.pack(">I", zlib.crc32(header)) + plain[33:]


@pytest.mark.parametrize(
    ("model", "given", "cause"),
    [
        ("picture", as_tensor(saved(noise(64, 64, 3))[:5000]), "damaged"),
        ("picture", as_tensor(saved(noise(64, 64, 3), "JPEG")[:1500]), "damaged"),
        ("picture", as_tensor(saved(noise(4, 4), "PPM")), "neither a JPEG, PNG"),
        ("picture", as_tensor(b""), "neither a JPEG, PNG"),
        ("picture", as_tensor(png_claiming(8193)), "more than 67108864 pixels"),
        ("picture", as_tensor(png_claiming(100000)), "more than 67108864 pixels"),
        ("nv12", noise(1, 15, 15), "even size"),
        ("nv12", noise(1, 16, 16), "1.5 rows for each line"),
        ("nv12", noise(1, 9, 16), "crop of 8x6 at 4,2 lies outside the frame of 16x6"),
        ("luma", noise(1, 6, 7, 2), "needs an even width"),
        ("luma", noise(2, 6, 8, 2), "has 2 images"),
        ("bgr_nhwc", noise(1, 0, 8, 3), "empty"),
        ("bgr_nhwc", noise(1, 6, 8, 4), "the model takes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(images, transport, model, given, cause):
    with pytest.raises(InferenceServerException, match=f"input 'x'.*{cause}") as refusal:
        images.infer(transport, model, {"x": given})
    assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_in_the_config_name_their_line(images, cause):
    name = f"bad{list(MISTAKES).index(cause)}"
    (reason,) = [each["reason"] for each in images.post("/v2/repository/index").json if each["name"] == name]
    assert cause in reason
    assert "config.pbtxt:" in reason


def test_the_sample_reads_pictures_of_digits(server, tmp_path):
    _, pixels, _, digits = held_out_split()
    files = [saved(build_digit_picture.drawn(each, 40 + at % 50), "JPEG") for at, each in enumerate(pixels)]
    assert (server.infer("grpc", "digit_picture", {"pixels": as_tensor(*files)})["digit"] == digits).mean() > 0.95
    three = (ROOT / "models/digit_picture/three.png").read_bytes()
    reply = server.post("/v1/models/digit_picture:predict", {"instances": [{"b64": base64.b64encode(three).decode()}]})
    assert reply.json["predictions"][0]["digit"] == 3
    assert server.post("/v2/models/digit_picture/infer", three, {"Inference-Header-Content-Length": "0"}).status == 200
    build_digit_picture.build(tmp_path)
    for name in "config.pbtxt", "1/model.onnx":
        assert (tmp_path / name).read_bytes() == (ROOT / "models/digit_picture" / name).read_bytes()
