"""Sample data, models and helpers that the tests of `onnxsmith.data` share."""

import struct
import zlib

import numpy as np

from worker.builders import make_model

_RNG = np.random.default_rng(0)

ARRAY_INPUTS = "float[N,3] x, int64[N,T] ids"
FEATURES = _RNG.standard_normal((11, 1, 3)).astype(np.float32)
TOKEN_IDS = _RNG.integers(0, 99, (11, 1, 4))
LABELS = np.arange(11) % 3
# The same data, as one mapping per sample and as one stack.
RECORDS = [
    {"x": features, "ids": token_ids, "label": np.array(label)}
    for features, token_ids, label in zip(FEATURES, TOKEN_IDS, LABELS, strict=True)
]
STACK = {"x": FEATURES[:, 0], "ids": TOKEN_IDS[:, 0], "label": LABELS}

LABEL_BUDGET = {"max_points_lost": 1}
LABELED_FILE_NAMES = ("set/007.npz", "set/a b.npz", "set/caf\u00e9.npz")

NCHW_INPUT = "float[N,3,6,8] x"
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)

BERT_INPUTS = "int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids"
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "café", "good", "bad", ",", '"']
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {token: index for index, token in enumerate(VOCABULARY)},
    },
}

ENCODER_MODEL = make_model(
    """g (int64[B,T] input_ids, int64[B,T] attention_mask, int32[B,T] token_type_ids)
        => (float[B,T,4] y) <int64[1] last = {2}> {
        a = Gather(words, input_ids)  b = Gather(types, token_type_ids)  c = Add(a, b)
        m = Cast<to=1>(attention_mask)  n = Unsqueeze(m, last)  y = Mul(c, n) }""",
    words=(300, 4),
    types=(2, 4),
)


def assert_equals_records(samples):
    """Assert that `samples` have the inputs and labels of `RECORDS`."""
    assert [sample.label.tolist() for sample in samples] == LABELS[:, None].tolist()
    for sample, record in zip(samples, RECORDS, strict=True):
        feed = sample.load_inputs()
        for name in ("x", "ids"):
            np.testing.assert_array_equal(feed[name], record[name], strict=True)


def collect_sizes(samples, input_name, axis):
    return {sample.load_inputs()[input_name].shape[axis] for sample in samples}


def collect_values(samples, input_name):
    arrays = [sample.load_inputs()[input_name] for sample in samples]
    return set(np.concatenate(arrays, axis=None).tolist())


def convert_to_nchw(pixels):
    return np.asarray(pixels, np.float32).transpose(2, 0, 1)[None]


def write_16_bit_png(path, pixels):
    """Encode `pixels` directly, since Pillow cannot write multichannel 16-bit images."""
    height, width, channel_count = pixels.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    rows = pixels.astype(">u2").view(np.uint8).reshape(height, -1)
    # Use the Sub filter, so that decoding depends on the pixel size.
    left_neighbors = np.pad(rows, [(0, 0), (2 * channel_count, 0)])[:, : rows.shape[1]]
    scanlines = b"".join(b"\1" + row.tobytes() for row in rows - left_neighbors)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        b"IDAT": zlib.compress(scanlines),
        b"IEND": b"",
    }
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk_type, data in chunks.items():
            checksum = zlib.crc32(chunk_type + data)
            file.write(struct.pack(">I", len(data)) + chunk_type + data)
            file.write(struct.pack(">I", checksum))
