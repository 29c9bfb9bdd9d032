"""Ops and library functions, a few related ones to a signature."""

import numpy as np
import tensorflow as tf

from .common import TEXTS, chances, example, floats, integers, signatures

S, R, IMAGE = tf.strings, tf.raw_ops, tf.image
WORDS = ["a,b,,c", "", ",", "héé,llo", "one"]
EXAMPLES = [example(n=[1, 2], f=[0.5], s=["a", "b", "c"], extra=[1]), example(n=[3, 4]), example(n=[5, 6], s=["é"])]
FEATURES = {
    "n": tf.io.FixedLenFeature([2], tf.int64),
    "f": tf.io.FixedLenFeature([], tf.float32, -1.0),
    "s": tf.io.VarLenFeature(tf.string),
}
PIXELS = integers(256, 9, 11, 4, dtype=np.uint8)
# Smooth, since decoders differ most where colour changes from pixel to pixel.
SMOOTH = np.stack(np.broadcast_arrays(np.arange(32)[:, None] * 4, np.arange(24) * 5, 90), axis=2).astype(np.uint8)
JPEG, PNGS = tf.io.encode_jpeg(SMOOTH), [tf.io.encode_png(PIXELS[..., :count]).numpy() for count in (1, 2, 3, 4)]
CORNERS = np.concatenate([low := chances(12, 2) * 0.5, low + 0.2 + chances(12, 2) * 0.4], axis=1)
GAPPY = np.float32([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 5]])
SOUND = chances(900, 2) - 0.5
FILTERS = ["bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]


def split(x):
    return S.split(x, ",")


def sparse(x):
    return tf.sparse.from_dense(x)


def each_picture(decode):
    return lambda x: tf.map_fn(lambda one: IMAGE.resize(decode(one), [4, 5]), x, fn_output_signature=tf.float32)


STRINGS = {
    "case": (lambda x: [S.lower(x), S.upper(x), S.lower(x, "utf-8"), S.upper(x, "utf-8"), S.strip(x)], TEXTS),
    "length": (lambda x: [S.length(x), S.length(x, unit="UTF8_CHAR"), x == "", x != "a"], TEXTS),
    "substr": (lambda x: [S.substr(x, 0, 3, unit="UTF8_CHAR"), S.substr(x + "ab", -2, 1)], TEXTS),
    "join": (lambda x: [S.join([x, "k", x], "-"), x + "!", S.reduce_join(split(x), -1, separator="+")], WORDS),
    "reduce_join": (lambda x: [S.reduce_join(x, axes, True, "_") for axes in (0, 1, None)], [["a", "b"], ["c", ""]]),
    "regex": (
        lambda x: [
            S.regex_replace(x, r"(\pL)(\w*)", r"\2<\1>"),
            S.regex_replace(x, "a*", "-"),
            S.regex_replace(x, "[[:punct:]]", "", replace_global=False),
            S.regex_full_match(x, ".*cat.*"),
        ],
        TEXTS,
    ),
    "split": (lambda x: [S.split(x), S.split(x, " "), S.split(x, maxsplit=1), S.split(x, "at", 1)], TEXTS),
    "split_v1": (lambda x: [R.StringSplit(input=x, delimiter=",l", skip_empty=s) for s in (True, False)], WORDS),
    "bytes": (lambda x: S.bytes_split(x).to_tensor(), WORDS),
    "ngrams": (lambda x: [S.ngrams(S.split(x), [1, 3]), S.ngrams(S.split(x), 2, "_", ("<", ">"))], TEXTS),
    "unicode": (lambda x: [S.unicode_decode_with_offsets(x, "UTF-8"), S.unicode_split(x, "UTF-8").to_tensor()], TEXTS),
    "hashes": (
        lambda x: [
            S.to_hash_bucket_fast(x, 2**40),
            S.to_hash_bucket(x, 1000),
            S.to_hash_bucket_strong(x, 1000, [1, 2**62]),
        ],
        [("héllo wörld" * 20)[:length] for length in (*range(20), 31, 32, 33, 63, 64, 65, 130, 200)],
    ),
    "as_string": (
        lambda x, n: [S.as_string(x), S.as_string(x, 2, True), S.as_string(n, width=4, fill="0"), S.as_string(n > 2)],
        floats(4) * 100,
        np.int64([-3, 0, 12, 2**40]),
    ),
    "to_number": (lambda x, n: [S.to_number(x), S.to_number(n, tf.int64)], ["1.5", " -2e3", "inf"], ["7", "-12"]),
    "base64": (lambda x: [tf.io.encode_base64(x), tf.io.decode_base64(tf.io.encode_base64(x, True))], TEXTS),
    "raw": (lambda x: [tf.io.decode_raw(x, tf.int16), tf.io.decode_raw(x, tf.uint8, fixed_length=6)], ["abcd", "éè"]),
    "csv": (lambda x: tf.io.decode_csv(x, [[0.5], ["none"], [7]]), ['1.5,"a,""b""",2', ",,", "3,x,"]),
    "moves": (
        lambda x: [
            tf.where(x == "", "none", x),
            tf.gather(x, [2, 0]),
            tf.tile(x[:, None], [1, 2]),
            tf.concat([x, x[::-1]], 0),
            tf.stack([x, x], 1),
            tf.boolean_mask(x, x != ""),
            tf.fill(tf.shape(x), "a"),
            tf.zeros_like(x),
            tf.pad(x, [[1, 2]], constant_values="pad"),
            tf.unique(tf.concat([x, x], 0)),
            tf.transpose(tf.broadcast_to(x, [2, tf.size(x)])),
            tf.split(tf.stack([x, x], 1), 2, 1),
            tf.gather_nd(x, [[1], [0]]),
        ],
        WORDS,
    ),
    "binary_moves": (lambda x: [tf.gather(x, [1, 0]), tf.reshape(x, [-1, 1]), x[0]], [b"\xff\0", b"a\0b"]),
    "bytes_in_lists": (lambda x: tf.map_fn(lambda one: S.substr(one, 0, 2), x), [b"\xff\0a", b"b\xfec"]),
    "each": (lambda x: tf.map_fn(lambda one: S.reduce_join(S.split(one), separator="|"), x), TEXTS),
    "example": (lambda x: tf.io.parse_example(x, FEATURES), EXAMPLES),
    "example_single": (lambda x: tf.io.parse_single_example(x, FEATURES), EXAMPLES[0]),
    "example_ragged": (lambda x: tf.io.parse_example(x, {"s": tf.io.RaggedFeature(tf.string)}), EXAMPLES),
    "example_padded": (
        lambda x: tf.io.parse_example(x, {"s": tf.io.FixedLenSequenceFeature([], tf.string, True, "?")}),
        EXAMPLES,
    ),
}
SPARSE = {
    "ragged": (
        lambda x: [split(x).to_tensor("-", shape=[None, 3]), split(x).to_sparse(), split(x).row_lengths()],
        WORDS,
    ),
    "ragged_slices": (lambda x: [split(x)[:, :2], tf.gather(split(x), [3, 0]), split(x)[1:]], WORDS),
    "ragged_joins": (lambda x: [tf.concat([split(x), split(x)], 1), tf.ragged.range(S.length(x))], WORDS),
    "ragged_reductions": (
        lambda x: [f(tf.RaggedTensor.from_tensor(x, padding=0), 1) for f in (tf.reduce_sum, tf.reduce_max)],
        GAPPY,
    ),
    "ragged_mask": (lambda x: tf.ragged.boolean_mask(x, x > 0).to_tensor(), GAPPY),
    "ragged_cross": (
        lambda x: [tf.ragged.cross([split(x), x[:, None]]), tf.ragged.cross_hashed([split(x)] * 2)],
        WORDS,
    ),
    "dense": (lambda x: tf.sparse.to_dense(tf.sparse.reshape(sparse(x), [2, -1]), -1), GAPPY),
    "fill": (lambda x: tf.sparse.fill_empty_rows(sparse(x), 9.0), GAPPY),
    "cut": (lambda x: [tf.sparse.slice(sparse(x), [0, 1], [9, 2]), tf.sparse.transpose(sparse(x))], GAPPY),
    "concat": (lambda x: [tf.sparse.concat(axis, [sparse(x), sparse(-x)]) for axis in (0, 1)], GAPPY),
    "product": (lambda x, w: tf.sparse.sparse_dense_matmul(sparse(x), w), GAPPY, floats(4, 2)),
    "sums": (lambda x: [tf.sparse.reduce_sum(sparse(x), 1), tf.sparse.add(sparse(x), x)], GAPPY),
    "embedding": (
        lambda ids, w: [
            tf.nn.safe_embedding_lookup_sparse(w, sparse(ids), combiner=way) for way in ("sum", "mean", "sqrtn")
        ],
        GAPPY.astype(np.int64),
        floats(6, 3),
    ),
    "cross": (
        lambda x: [tf.sparse.cross([split(x).to_sparse(), x[:, None]]), tf.sparse.cross_hashed([x[:, None]] * 2, 50)],
        WORDS,
    ),
    "bincount": (
        lambda x: [
            tf.math.bincount(x),
            tf.math.bincount(x, axis=-1, minlength=7, binary_output=True),
            tf.math.bincount(sparse(x), axis=-1),
        ],
        GAPPY.astype(np.int32),
    ),
}
PICTURES = {
    **{f"png_{n}": (lambda x, n=n: [tf.io.decode_png(x[at], n) for at in range(4)], PNGS) for n in (0, 1, 3, 4)},
    "jpeg": (lambda x: [tf.io.decode_jpeg(x), tf.io.decode_jpeg(x, 1), tf.io.decode_jpeg(x, ratio=2)], JPEG),
    "jpeg_window": (lambda x: [tf.io.decode_and_crop_jpeg(x, [8, 8, 16, 8]), IMAGE.extract_jpeg_shape(x)], JPEG),
    "any_format": (each_picture(lambda x: tf.io.decode_image(x, 3, tf.float32, expand_animations=False)), PNGS),
    "in_base64": (each_picture(lambda x: tf.io.decode_png(tf.io.decode_base64(x), 3)), tf.io.encode_base64(PNGS)),
    "encode": (lambda x: tf.io.decode_png(tf.io.encode_png(x)), PIXELS),
    "jpeg_again": (lambda x: tf.io.decode_jpeg(tf.io.encode_jpeg(x)), SMOOTH),
    "resize": (
        lambda x: [
            IMAGE.resize(x, size, method, antialias=smooth)
            for size in ([3, 4], [9, 8])
            for method in FILTERS
            for smooth in (False, True)
        ],
        floats(1, 6, 7, 1),
    ),
    "fit": (
        lambda x: [
            IMAGE.resize_with_pad(x, 5, 5),
            IMAGE.resize_with_crop_or_pad(x, 4, 9),
            IMAGE.central_crop(x, 0.6),
            IMAGE.resize(x, [4, 4], preserve_aspect_ratio=True),
        ],
        floats(2, 6, 7, 1),
    ),
    "colour": (
        lambda x: [
            IMAGE.rgb_to_grayscale(x),
            IMAGE.per_image_standardization(x),
            IMAGE.convert_image_dtype(x, tf.uint8, saturate=True),
            IMAGE.rgb_to_hsv(x),
            IMAGE.hsv_to_rgb(x),
            IMAGE.rot90(x),
        ],
        chances(2, 3, 4, 3),
    ),
    "crop": (
        lambda x, b: [IMAGE.crop_and_resize(x, b, [0, 1] * 6, [3, 2], way, 0.5) for way in ("bilinear", "nearest")],
        floats(2, 6, 7, 2),
        CORNERS,
    ),
    "suppress": (
        lambda b, s: IMAGE.combined_non_max_suppression(b, s, 3, 7, 0.3, 0.2),
        CORNERS.reshape(2, 6, 1, 4),
        chances(2, 6, 3),
    ),
    "suppress_padded": (lambda b, s: IMAGE.non_max_suppression_padded(b, s, 5, 0.3, 0.1, True), CORNERS, chances(12)),
}
SOUNDS = {
    "wav": (lambda x: [tf.audio.decode_wav(x), tf.audio.decode_wav(x, 3, 950)], tf.audio.encode_wav(SOUND, 16000)),
    "mfcc": (
        lambda x: R.Mfcc(
            spectrogram=R.AudioSpectrogram(input=x, window_size=400, stride=160, magnitude_squared=True),
            sample_rate=16000,
        ),
        SOUND,
    ),
    "mel": (
        lambda x: tf.signal.mfccs_from_log_mel_spectrograms(
            tf.math.log(abs(tf.signal.stft(x, 200, 300)) @ tf.signal.linear_to_mel_weight_matrix(8, 129) + 1e-3)
        ),
        SOUND.T,
    ),
    "inverse": (lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 16, 8), 16, 8), floats(2, 40)),
    "greedy": (lambda x, n: tf.nn.ctc_greedy_decoder(x, n), floats(7, 2, 4), np.int32([7, 4])),
    "block_lstm": (
        lambda x, c, w, p, b: R.BlockLSTM(
            seq_len_max=3, x=x, cs_prev=c, h_prev=c, w=w, wci=p, wcf=-p, wco=p, b=b, use_peephole=True
        )[6],
        *(floats(3, 2, 3), floats(2, 2), floats(5, 8), floats(2), floats(8)),
    ),
}


def grown(x):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False, element_shape=[None, 4])
    turn = tf.while_loop(lambda at, _: at < 3, lambda at, items: (at + 1, items.write(at, x[: at + 1])), (0, items))
    return turn[1].concat()


def with_gradient(x):
    """The tape makes the branch and the loop keep their inner values."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.cond(x[0, 1] > 0, lambda: tf.tanh(x * x), lambda: x + 1)
        y = tf.while_loop(lambda at, _: at < 2, lambda at, y: (at + 1, tf.sin(y * y)), (0, y))[1]
    tape.gradient(y, x)
    return y


def quantized(x, mode, dtype):
    steps = tf.quantization.quantize(x, -2.0, 3.0, dtype, mode)
    return tf.quantization.dequantize(*steps, mode)


NUMBERS = {
    "switch": (
        lambda x, at: [tf.switch_case(at[n], [lambda: x + 1, lambda: x[:1], lambda: x * x]) for n in range(4)],
        floats(2, 3),
        np.int32([0, 1, 2, -1]),
    ),
    "list": (grown, GAPPY),
    "scan": (lambda x: [tf.scan(tf.add, x), tf.foldl(tf.maximum, x), tf.vectorized_map(tf.reduce_sum, x)], GAPPY),
    "quantize": (
        lambda x: [quantized(x, m, t) for m in ("MIN_COMBINED", "MIN_FIRST", "SCALED") for t in (tf.quint8, tf.qint8)],
        floats(3, 4),
    ),
    "wide_product": (lambda x: tf.matmul(x, x, output_type=tf.int32), np.int8([[100, -128], [127, 90]])),
    "round_trip": (lambda x: tf.quantization.quantize_and_dequantize_v2(x, -1, 2, range_given=True), floats(3, 4)),
    "order": (lambda x: [tf.sort(x), tf.argsort(x, 0, "DESCENDING"), tf.searchsorted(tf.sort(x), -x)], floats(3, 4)),
    "running": (lambda x: [tf.math.cumprod(x, 1, True, True), tf.math.cumulative_logsumexp(x, 1)], floats(3, 4)),
    "special": (
        lambda x: [
            *(f(x) for f in (tf.math.is_finite, tf.math.reciprocal_no_nan, tf.nn.gelu, tf.nn.silu, tf.nn.l2_loss)),
            *(f(x, x + 1) for f in (tf.math.xlogy, tf.math.xlog1py, tf.math.xdivy, tf.math.multiply_no_nan)),
            tf.math.erfinv(x / 6),
            tf.math.l2_normalize(x, 1),
            tf.norm(x, axis=1),
            tf.math.reduce_std(x, 1),
            tf.math.count_nonzero(x, 1),
        ],
        GAPPY,
    ),
    "bits": (lambda x: [tf.bitwise.left_shift(x, 3), tf.bitwise.invert(x), tf.truncatediv(-x, 2)], np.int32([1, 7])),
    "repeat": (lambda x, n: [tf.repeat(x, n, 0), tf.sequence_mask(n), tf.eye(tf.size(n))], GAPPY, np.int32([2, 0, 1])),
    "losses": (
        lambda x, n: [
            tf.nn.sparse_softmax_cross_entropy_with_logits(n, x),
            tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(n, 4), x),
        ],
        GAPPY,
        np.int32([2, 0, 1]),
    ),
    "traced_for_training": (with_gradient, GAPPY),
    "checks": (lambda x: [tf.debugging.assert_non_negative(x), tf.ensure_shape(x, [3, 4])][1], GAPPY),
    "printing": (lambda x: [tf.print("rows", tf.shape(x)), x + 1][1], GAPPY),
}
GROUPS = {"strings": STRINGS, "sparse": SPARSE, "pictures": PICTURES, "sounds": SOUNDS, "numbers": NUMBERS}
MODELS = {name: signatures(cases) for name, cases in GROUPS.items()}
