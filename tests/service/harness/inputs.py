"""Small models, samples and specs that make a job behave in a known way."""

import io
import zipfile

import numpy as np
import onnx

UNTIMED_SPEC = '{"measure_latency": false}'
FAILING_GATE_SPEC = "require: {max_size_mb: 0.00001}"
INVALID_MODEL = b"not a model"
WEIGHTS = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)


def make_tiny_proto():
    """Build `Relu(x @ WEIGHTS)`, with an Identity node for the optimizer to remove."""
    model = _parse_model("""tiny (float[N, 32] x) => (float[N, 32] y) {
        x_copy = Identity(x)
        product = MatMul(x_copy, weights)
        y = Relu(product)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    return model


def make_tiny_model():
    return make_tiny_proto().SerializeToString()


def make_scaled_model(scale):
    """Build the tiny model with its weights multiplied by `scale`."""
    model = make_tiny_proto()
    model.graph.initializer[0].raw_data = (WEIGHTS * np.float32(scale)).tobytes()
    return model.SerializeToString()


def make_padded_model(size_bytes):
    """Build the tiny model with an unused initializer of `size_bytes`."""
    model = make_tiny_proto()
    padding = np.random.default_rng(2).integers(256, size=size_bytes, dtype=np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(padding, "padding"))
    return model.SerializeToString()


def make_loop_model():
    """Build a model whose Loop has the input `steps` as its trip count."""
    return _parse_model("""loop (int64 steps) => (float y) {
        zero = Constant<value = float {0}>()
        condition = Constant<value = bool {1}>()
        y = Loop(steps, condition, zero) <
            body = step (int64 i, bool condition_in, float a) => (bool condition_out, float b) {
                condition_out = Identity(condition_in)
                b = Cos(a)
            }
        >
    }""").SerializeToString()


def make_allocating_model():
    """Build a model that allocates a float tensor whose shape is the input `size`."""
    return _parse_model("""allocating (int64[1] size) => (float[1] y) {
        ones = ConstantOfShape<value = float[1] {1}>(size)
        y = ReduceSum(ones)
    }""").SerializeToString()


def make_tiny_sample(seed):
    x = np.random.default_rng(seed).normal(size=(4, 32))
    return encode_npz(x=x.astype(np.float32))


def write_sample_directory(directory, sample_count=16):
    """Create `directory` with samples for the tiny model, and return it."""
    directory.mkdir()
    for seed in range(sample_count):
        (directory / f"{seed}.npz").write_bytes(make_tiny_sample(seed))
    return directory


def encode_npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def encode_zip(contents_by_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in contents_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _parse_model(graph_text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + graph_text)
