"""Generate seeded random graphs from the operators and patterns that the rules match."""

import math
import random

import numpy as np
import onnx
from onnx import TensorProto, helper

# Each generator appears once per unit of its sampling weight.
PATTERN_GENERATORS = []


def register_pattern(weight=1):
    """Register a function that extends a value, or returns None if its shape is unsuitable."""

    def register_generator(generator):
        PATTERN_GENERATORS.extend([generator] * weight)
        return generator

    return register_generator


class RandomGraphBuilder:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.array_rng = np.random.default_rng(self.rng.getrandbits(32))
        self.opset = self.choose([11, 12, 13, 14, 17, 18, 20, 23])
        self.nodes = []
        self.initializers = []
        self.name_count = 0
        # By value name. A dynamic dimension is a string.
        self.shapes = {}

    def create_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def choose(self, options):
        return self.rng.choice(options)

    def draw_bool(self, probability=0.5):
        return self.rng.random() < probability

    def draw_axis(self, x):
        rank = len(self.shapes[x])
        return self.rng.randrange(-rank, rank)

    def draw_broadcastable_shape(self, x):
        shape = self.shapes[x][self.rng.randint(0, len(self.shapes[x])) :]
        return [size if isinstance(size, int) and self.draw_bool() else 1 for size in shape]

    def add_constant(self, value, dtype=np.float32):
        name = self.create_name("c")
        self.initializers.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_int64s(self, *values):
        return self.add_constant(values, np.int64)

    def add_weight(self, *shape):
        fan_in = max(shape[1:], default=1)
        return self.add_constant(self.array_rng.standard_normal(shape) / math.sqrt(fan_in))

    def add_factor(self, shape):
        """Add a constant with magnitudes in [0.5, 2], which is safe as a divisor."""
        return self.add_constant(self.array_rng.uniform(0.5, 2, shape) * self.choose([1, 1, -1]))

    def add_op(self, op_type, *inputs, shape=None, **attributes):
        """Add a node. Scalar inputs become constants; `shape` defaults to the first known one."""
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        if op_type in ("Add", "Mul", "Max", "Min") and self.draw_bool():
            names.reverse()
        output = self.create_name("v")
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        input_shapes = (self.shapes[x] for x in inputs if x in self.shapes)
        self.shapes[output] = next(input_shapes, ()) if shape is None else tuple(shape)
        return output

    def add_axes_op(self, op_type, x, axes, shape, **attributes):
        if self.opset >= (13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.add_op(op_type, x, self.add_int64s(*axes), shape=shape, **attributes)
        return self.add_op(op_type, x, axes=axes, shape=shape, **attributes)

    def add_reduction(self, op_type, x, axes, *, keepdims=True):
        reduced_axes = {axis % len(self.shapes[x]) for axis in axes}
        output_shape = [
            1 if axis in reduced_axes else size
            for axis, size in enumerate(self.shapes[x])
            if keepdims or axis not in reduced_axes
        ]
        return self.add_axes_op(op_type, x, axes, output_shape, keepdims=int(keepdims))

    def add_random_patterns(self, x, pattern_count):
        """Return `x` and the outputs of `pattern_count` patterns that depend on it."""
        values = [x]
        while len(values) <= pattern_count:
            source = values[-1] if self.draw_bool(0.85) else self.choose(values)
            if output := self.choose(PATTERN_GENERATORS)(self, source):
                values.append(output)
        return values


def _replace_dim(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


@register_pattern(weight=4)
def add_arithmetic(graph, x):
    op_type = graph.choose(["Add", "Sub", "Mul", "Div"])
    constant = graph.add_factor(graph.draw_broadcastable_shape(x))
    if op_type == "Sub" and graph.draw_bool():
        return graph.add_op(op_type, constant, x)
    return graph.add_op(op_type, x, constant)


@register_pattern()
def add_per_channel_affine(graph, x):
    shape = graph.shapes[x]
    if len(shape) < 2 or not isinstance(shape[1], int):
        return None
    if graph.draw_bool():
        op_type = graph.choose(["Add", "Mul"])
        return graph.add_op(op_type, x, graph.add_factor([shape[1]] + [1] * (len(shape) - 2)))
    variance = graph.add_constant(graph.array_rng.uniform(0.5, 2, shape[1]))
    parameters = [graph.add_factor(shape[1]) for _ in range(3)]
    epsilon = graph.choose([1e-5, 0.1])
    return graph.add_op("BatchNormalization", x, *parameters, variance, epsilon=epsilon)


@register_pattern()
def add_trivial_op(graph, x):
    op_type, *operands = graph.choose(
        [["Identity"], ["Dropout"], ["Add", 0], ["Div", 1], ["Sum"], ["Neg"]]
    )
    return graph.add_op(op_type, x, *operands)


@register_pattern()
def add_rank_increasing_broadcast(graph, x):
    shape = graph.shapes[x]
    if len(shape) >= 4:
        return None
    array = np.full([graph.choose([1, 2])] + [1] * len(shape), graph.choose([0, 1, 2]))
    op_type = graph.choose(["Add", "Mul"])
    return graph.add_op(op_type, x, graph.add_constant(array), shape=(len(array), *shape))


@register_pattern()
def add_activation(graph, x):
    op_type = graph.choose(["Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Abs"])
    return graph.add_op(op_type, x)


@register_pattern()
def add_clamp(graph, x):
    lower = graph.choose([-1, 0, 0, 0.5])
    upper = graph.choose([0.25, 1, 6])
    op_type, *bounds = graph.choose(
        [
            ["Clip", lower, upper],
            ["Clip", lower],
            ["Clip", "", upper],
            ["Max", lower],
            ["Min", upper],
        ]
    )
    return graph.add_op(op_type, x, *bounds)


@register_pattern()
def add_hard_activation(graph, x):
    shift = graph.choose([3, 3, 2])
    upper_bound = graph.choose([6, 6, 5])
    gate = graph.add_op("Clip", graph.add_op("Add", x, shift), 0, upper_bound)
    if graph.draw_bool():
        gate = graph.add_op("Div", gate, graph.choose([6, upper_bound]))
        return graph.add_op("Mul", x, gate) if graph.draw_bool() else gate
    return graph.add_op("Div", graph.add_op("Mul", x, gate), 6)


@register_pattern()
def add_smooth_activation(graph, x):
    variant = graph.choose(["erf", "tanh", "silu"])
    if variant == "silu":
        numerator = graph.choose([x, 1])
        exponential = graph.add_op("Exp", graph.add_op("Neg", x))
        return graph.add_op("Div", numerator, graph.add_op("Add", exponential, 1))
    if variant == "erf":
        gate = graph.add_op("Erf", graph.add_op("Div", x, graph.choose([2**0.5, 2**0.5, 1.5])))
    else:
        cubic_term = graph.add_op("Mul", graph.add_op("Pow", x, 3), 0.044715)
        polynomial = graph.add_op("Add", x, cubic_term)
        gate = graph.add_op("Tanh", graph.add_op("Mul", polynomial, (2 / math.pi) ** 0.5))
    scaled = graph.add_op("Mul", x, graph.choose([0.5, 0.5, 1]))
    return graph.add_op("Mul", scaled, graph.add_op("Add", gate, 1))


@register_pattern()
def add_normalization(graph, x):
    if not graph.shapes[x]:
        return None
    axes = [graph.choose([-1, -1, graph.draw_axis(x)])]
    if graph.draw_bool(0.7):
        mean = graph.add_reduction("ReduceMean", x, axes if graph.draw_bool(0.9) else [0])
        x = graph.add_op("Sub", x, mean)
    square = graph.add_op("Pow", x, 2) if graph.draw_bool() else graph.add_op("Mul", x, x)
    variance = graph.add_reduction("ReduceMean", square, axes)
    return graph.add_op("Div", x, graph.add_op("Sqrt", graph.add_op("Add", variance, 0.1)))


@register_pattern()
def add_softmax(graph, x):
    if not graph.shapes[x]:
        return None
    if graph.draw_bool():
        return graph.add_op("Softmax", x, axis=graph.draw_axis(x))
    axes = [graph.draw_axis(x)]
    maximum = graph.add_reduction("ReduceMax", x, axes)
    numerator = graph.add_op("Exp", graph.add_op("Sub", x, maximum))
    return graph.add_op("Div", numerator, graph.add_reduction("ReduceSum", numerator, axes))


@register_pattern(weight=3)
def add_convolution(graph, x):
    shape = graph.shapes[x]
    if len(shape) not in (3, 4) or not isinstance(shape[1], int):
        return None
    spatial_rank = len(shape) - 2
    group_count = graph.choose([1, 1, shape[1]])
    channel_count = group_count * graph.choose([1, 2, 3])
    kernel_size = graph.choose([1, 3])
    kernel_shape = [kernel_size] * spatial_rank
    bias = graph.add_factor(channel_count)
    bias_inputs = [bias] if graph.draw_bool() else []
    pads = [kernel_size // 2] * spatial_rank
    if graph.draw_bool(0.2):
        op_type = "ConvTranspose"
        weight = graph.add_weight(shape[1], channel_count // group_count, *kernel_shape)
        attributes = {"pads": pads * 2}
    else:
        op_type = "Conv"
        weight = graph.add_weight(channel_count, shape[1] // group_count, *kernel_shape)
        attributes = graph.choose([{"pads": pads * 2}, {"auto_pad": "SAME_UPPER"}, {}])
        if not attributes:
            mode = graph.choose(["constant", "constant", "edge"])
            pads_input = graph.add_int64s(0, 0, *pads, 0, 0, *pads)
            x = graph.add_op("Pad", x, pads_input, graph.choose([0, 0, 1]), mode=mode)
    output_shape = (shape[0], channel_count, *shape[2:])
    return graph.add_op(
        op_type, x, weight, *bias_inputs, group=group_count, shape=output_shape, **attributes
    )


@register_pattern(weight=3)
def add_dense_layer(graph, x):
    shape = graph.shapes[x]
    channel_count = graph.choose([1, 2, 4, 6])
    if not shape or not isinstance(shape[-1], int):
        return None
    output_shape = _replace_dim(shape, -1, channel_count)
    weight_shape = (shape[-1], channel_count)
    if len(shape) != 2 or graph.draw_bool():
        return graph.add_op("MatMul", x, graph.add_weight(*weight_shape), shape=output_shape)
    is_transposed = graph.draw_bool()
    weight = graph.add_weight(*(weight_shape[::-1] if is_transposed else weight_shape))
    attributes = {
        "alpha": graph.choose([1.0, 0.5]),
        "beta": graph.choose([1.0, 2.0]),
        "transB": int(is_transposed),
    }
    bias = graph.add_factor(graph.choose([[], [channel_count], [1, channel_count]]))
    return graph.add_op("Gemm", x, weight, bias, shape=output_shape, **attributes)


@register_pattern()
def add_pooling(graph, x):
    shape = graph.shapes[x]
    if len(shape) != 4:
        return None
    if graph.draw_bool(0.3):
        return graph.add_op("GlobalAveragePool", x, shape=(*shape[:2], 1, 1))
    if graph.draw_bool(0.3):
        return graph.add_reduction("ReduceMean", x, [2, 3], keepdims=graph.draw_bool())
    return graph.add_op(
        "AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=graph.choose([0, 1])
    )


@register_pattern(weight=2)
def add_transpose(graph, x):
    shape = graph.shapes[x]
    permutation = graph.rng.sample(range(len(shape)), len(shape))
    if not permutation:
        return None
    output_shape = [shape[axis] for axis in permutation]
    return graph.add_op("Transpose", x, perm=permutation, shape=output_shape)


@register_pattern()
def add_transposed_pattern(graph, x):
    """Add another pattern between a Transpose and its inverse."""
    if not (transposed := add_transpose(graph, x)):
        return None
    permutation = helper.get_node_attr_value(graph.nodes[-1], "perm")
    generators = [
        add_arithmetic,
        add_clamp,
        add_hard_activation,
        add_skip_connection,
        add_rank_increasing_broadcast,
        add_smooth_activation,
    ]
    y = graph.choose(generators)(graph, transposed)
    if y is None or graph.shapes[y] != graph.shapes[transposed]:
        return y
    inverse = np.argsort(permutation).tolist()
    return graph.add_op("Transpose", y, perm=inverse, shape=graph.shapes[x])


@register_pattern()
def add_squeeze_or_unsqueeze(graph, x):
    shape = list(graph.shapes[x])
    if 1 in shape and graph.draw_bool():
        axis = shape.index(1)
        del shape[axis]
        return graph.add_axes_op("Squeeze", x, [axis], shape)
    axis = graph.rng.randint(0, len(shape))
    shape.insert(axis, 1)
    return graph.add_axes_op("Unsqueeze", x, [axis], shape) if len(shape) <= 5 else None


@register_pattern(weight=2)
def add_reshape(graph, x):
    """Merge two axes or split one, with a target that is constant or computed from the shape."""
    shape = list(graph.shapes[x])
    if len(shape) < 2:
        return None
    axis = graph.rng.randrange(len(shape) - 1)
    first_size, second_size = shape[axis : axis + 2]
    if second_size in (4, 6) and len(shape) < 5:
        new_sizes = [first_size, 2, second_size // 2]
    elif isinstance(first_size, int) and isinstance(second_size, int):
        new_sizes = [first_size * second_size]
    else:
        new_sizes = [graph.create_name("n")]
    output_shape = [*shape[:axis], *new_sizes, *shape[axis + 2 :]]

    def add_target_element(index, size):
        if size not in shape:
            return graph.add_int64s(size if isinstance(size, int) else -1)
        if shape[index : index + 1] == [size] and graph.draw_bool(0.3):
            return graph.add_int64s(0)
        return graph.add_op("Gather", graph.add_op("Shape", x), graph.add_int64s(shape.index(size)))

    elements = [add_target_element(index, size) for index, size in enumerate(output_shape)]
    target = graph.add_op("Concat", *elements, axis=0)
    return graph.add_op("Reshape", x, target, shape=output_shape)


@register_pattern(weight=2)
def add_gather_or_slice(graph, x):
    shape = graph.shapes[x]
    if not shape:
        return None
    axis = graph.draw_axis(x)
    if graph.draw_bool():
        output_shape = list(shape)
        del output_shape[axis]
        index = graph.add_constant(graph.choose([0, -1]), np.int64)
        return graph.add_op("Gather", x, index, axis=axis, shape=output_shape)
    windows = [(0, 1, 1), (0, 2**62, 1), (0, 2**62, 2), (0, 3, 1), (-2, 99, 1), (-1, -99, -1)]
    if shape[axis] in (2, 3, 4, 6):
        windows.append((1, 3, 1))
    window = graph.choose(windows)
    if isinstance(shape[axis], int):
        size = len(range(shape[axis])[slice(*window)])
    else:
        size = graph.create_name("n")
    start, stop, step = map(graph.add_int64s, window)
    axes = graph.add_int64s(axis)
    return graph.add_op("Slice", x, start, stop, axes, step, shape=_replace_dim(shape, axis, size))


def _add_shape_preserving_patterns(graph, x, pattern_count):
    """Add random patterns, and return the last value that has the shape of `x`."""
    values = graph.add_random_patterns(x, pattern_count)
    return next(value for value in reversed(values) if graph.shapes[value] == graph.shapes[x])


@register_pattern(weight=2)
def add_skip_connection(graph, x):
    shape = graph.shapes[x]
    y = _add_shape_preserving_patterns(graph, x, graph.choose([0, 1, 2]))
    if not shape or graph.draw_bool(0.7):
        return graph.add_op(graph.choose(["Add", "Add", "Sub", "Max"]), x, y)
    axis = graph.draw_axis(x)
    size = 2 * shape[axis] if isinstance(shape[axis], int) else graph.create_name("n")
    return graph.add_op("Concat", x, y, axis=axis, shape=_replace_dim(shape, axis, size))


@register_pattern()
def add_gated_sum(graph, x):
    if not graph.shapes[x]:
        return None
    gate = graph.add_op("Sigmoid", graph.add_reduction("ReduceMean", x, [graph.draw_axis(x)]))
    return graph.add_op("Add", x, graph.add_op("Mul", x, gate))


@register_pattern()
def add_attention(graph, x):
    shape = graph.shapes[x]
    if len(shape) != 3 or not isinstance(shape[2], int):
        return None

    def add_projection(permutation):
        product = graph.add_op("MatMul", x, graph.add_weight(shape[2], 6))
        biased = graph.add_op("Add", product, graph.add_factor(6))
        heads = graph.add_op("Reshape", biased, graph.add_int64s(0, 0, 2, 3))
        return graph.add_op("Transpose", heads, perm=permutation)

    query = add_projection([0, 2, 1, 3])
    key = add_projection([0, 2, 3, 1])
    scores = graph.add_op("Div", graph.add_op("MatMul", query, key), 30)
    probabilities = graph.add_op("Softmax", scores, axis=3)
    attended = graph.add_op("MatMul", probabilities, add_projection([0, 2, 1, 3]))
    tokens = graph.add_op("Transpose", attended, perm=[0, 2, 1, 3])
    return graph.add_op("Reshape", tokens, graph.add_int64s(0, 0, 6), shape=(*shape[:2], 6))


@register_pattern()
def add_cast_round_trip(graph, x):
    cast = graph.add_op("Cast", x, to=graph.choose([TensorProto.FLOAT, TensorProto.DOUBLE]))
    return graph.add_op("Cast", cast, to=TensorProto.FLOAT)


@register_pattern()
def add_if(graph, x):
    outer_nodes = graph.nodes
    bodies = {}
    for branch_name in ("then_branch", "else_branch"):
        graph.nodes = []
        output_name = graph.add_op("Identity", _add_shape_preserving_patterns(graph, x, 2))
        output = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None)
        bodies[branch_name] = helper.make_graph(
            graph.nodes, graph.create_name("body"), [], [output]
        )
    graph.nodes = outer_nodes
    condition = "flag" if graph.draw_bool() else graph.add_constant(graph.draw_bool(), bool)
    return graph.add_op("If", condition, shape=graph.shapes[x], **bodies)


def generate_random_model(seed):
    graph = RandomGraphBuilder(seed)
    input_shapes = [("N", 4, "H", "W"), (2, 4, 4, 4), ("N", "T", 6), (4, 4, 4), ("N", 4)]
    graph.shapes["x"] = graph.choose(input_shapes)
    _, *intermediate_names, last_name = graph.add_random_patterns("x", graph.rng.randint(4, 12))
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, graph.shapes["x"]),
        helper.make_tensor_value_info("flag", TensorProto.BOOL, ()),
    ]
    extra_output_names = [name for name in intermediate_names if graph.draw_bool(0.1)]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * len(graph.shapes[name]))
        for name in [*extra_output_names, last_name]
    ]
    proto = helper.make_graph(graph.nodes, "random", inputs, outputs, graph.initializers)
    opset_imports = [helper.make_opsetid("", graph.opset)]
    return helper.make_model(proto, opset_imports=opset_imports, ir_version=11)
