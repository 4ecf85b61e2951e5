"""A small seeded image classifier and samples for it, for a user's first job.

The model is untrained. Like an exporter's output, it has unfused batch normalization and a
decomposed HardSwish.
"""

import io
import zipfile

import numpy as np
import numpy.typing as npt
import onnx
import onnx.parser

_IMAGE_SIZE = 64
_CLASS_COUNT = 10
_SAMPLE_COUNT = 48
_KERNEL_SIZE = 3
_NOISE_STD = 0.02

type _Weight = npt.NDArray[np.float64]


class _NetworkBuilder:
    """Collects nodes in ONNX text syntax. Each `add_` method returns its output's name."""

    def __init__(self) -> None:
        self.node_lines: list[str] = []
        self.weights: dict[str, _Weight] = {}
        self.rng = np.random.default_rng(0)

    def add_node(self, name: str, operator: str, *inputs: str | _Weight) -> str:
        """Add a node, and an initializer for each of `inputs` that is an array."""
        quoted_names = []
        for index, value in enumerate(inputs):
            if isinstance(value, str):
                input_name = value
            else:
                input_name = f"{name}.{index}"
                self.weights[input_name] = value
            quoted_names.append(f'"{input_name}"')
        self.node_lines.append(f'["{name}"] "{name}" = {operator}({", ".join(quoted_names)})')
        return name

    def add_conv_norm(
        self, name: str, x: str, *, in_channels: int, out_channels: int, stride: int = 1
    ) -> str:
        # He initialization.
        fan_in = _KERNEL_SIZE**2 * in_channels
        kernel_shape = (out_channels, in_channels, _KERNEL_SIZE, _KERNEL_SIZE)
        kernel = self.rng.normal(0, (fan_in / 2) ** -0.5, kernel_shape)
        # A zero-mean kernel responds to patterns, so the predicted class depends on the image.
        kernel -= kernel.mean(axis=(1, 2, 3), keepdims=True)
        operator = f"Conv<pads = [1, 1, 1, 1], strides = [{stride}, {stride}]>"
        y = self.add_node(f"{name}/conv", operator, x, kernel)
        scale, variance = self.rng.uniform(0.7, 1.3, (2, out_channels))
        bias, mean = self.rng.normal(0, 0.1, (2, out_channels))
        return self.add_node(f"{name}/norm", "BatchNormalization", y, scale, bias, mean, variance)

    def add_residual_block(self, name: str, x: str, channels: int) -> str:
        y = self.add_conv_norm(f"{name}/a", x, in_channels=channels, out_channels=channels)
        y = self.add_node(f"{name}/a/relu", "Relu", y)
        y = self.add_conv_norm(f"{name}/b", y, in_channels=channels, out_channels=channels)
        y = self.add_node(f"{name}/add", "Add", y, x)
        return self.add_node(f"{name}/relu", "Relu", y)

    def add_hard_swish(self, name: str, x: str) -> str:
        y = self.add_node(f"{name}/shift", "Add", x, np.array(3.0))
        y = self.add_node(f"{name}/clip", "Clip", y, np.array(0.0), np.array(6.0))
        y = self.add_node(f"{name}/mul", "Mul", x, y)
        return self.add_node(f"{name}/div", "Div", y, np.array(6.0))


def create_model() -> bytes:
    """Return the serialized classifier."""
    builder = _NetworkBuilder()
    x = builder.add_node("scale", "Mul", "image", np.array(4.0))
    x = builder.add_conv_norm("stem", x, in_channels=3, out_channels=32, stride=2)
    x = builder.add_hard_swish("stem/act", x)
    x = builder.add_residual_block("block1", x, 32)
    x = builder.add_conv_norm("down", x, in_channels=32, out_channels=64, stride=2)
    x = builder.add_node("down/relu", "Relu", x)
    x = builder.add_residual_block("block2", x, 64)
    x = builder.add_residual_block("block3", x, 64)
    x = builder.add_node("head/pool", "GlobalAveragePool", x)
    x = builder.add_node("head/flatten", "Flatten", x)
    x = builder.add_node("head/dropout", "Dropout", x)
    head_weight = builder.rng.normal(0, 0.125, (64, _CLASS_COUNT))
    x = builder.add_node("head/matmul", "MatMul", x, head_weight)
    builder.add_node("logits", "Add", x, builder.rng.normal(0, 0.1, _CLASS_COUNT))

    header = '<ir_version: 8, opset_import: ["": 17]>'
    graph_input = f"float[N, 3, {_IMAGE_SIZE}, {_IMAGE_SIZE}] image"
    graph_output = f"float[N, {_CLASS_COUNT}] logits"
    body = " ".join(builder.node_lines)
    model = onnx.parser.parse_model(
        f"{header} example ({graph_input}) => ({graph_output}) {{ {body} }}"
    )
    for name, weight in builder.weights.items():
        initializer = onnx.numpy_helper.from_array(weight.astype(np.float32), name)
        model.graph.initializer.append(initializer)
    return model.SerializeToString()


def create_samples() -> bytes:
    """Return a zip archive of .npz files: colored stripes of random direction and frequency."""
    rng = np.random.default_rng(1)
    rows, columns = np.mgrid[:_IMAGE_SIZE, :_IMAGE_SIZE]
    archive_buffer = io.BytesIO()
    with zipfile.ZipFile(archive_buffer, "w") as archive:
        for index in range(_SAMPLE_COUNT):
            x_frequency, y_frequency = rng.uniform(-1, 1, 2)
            color = rng.uniform(-0.5, 0.5, (1, 3, 1, 1))
            image = color * np.sin(x_frequency * columns + y_frequency * rows)
            image += rng.normal(0, _NOISE_STD, image.shape)
            sample_buffer = io.BytesIO()
            np.savez(sample_buffer, image=image.astype(np.float32))
            # A `ZipInfo` has a fixed timestamp, so the archive always has the same upload id.
            archive.writestr(zipfile.ZipInfo(f"{index:02}.npz"), sample_buffer.getvalue())
    return archive_buffer.getvalue()
