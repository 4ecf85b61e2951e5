"""Conversion of weights and arithmetic to FP16."""

import numpy as np
import onnx
from onnx import TensorProto

from onnxsmith.precision.ignored_scope import ExclusionReason
from worker.builders import compute_sqnr_db, make_model, make_samples
from worker.precision.networks import (
    IMAGE_SHAPES,
    TOKEN_SHAPES,
    get_constant_arrays,
    get_layer,
    get_precisions,
    make_conv_model,
    make_mlp_model,
)

AFFINE_FOLDING_RULES = ["fold_affine_backward", "fold_affine_forward", "fold_affine_upstream"]


def get_cast_nodes(proto):
    return [node for node in proto.graph.node if node.op_type == "Cast"]


def test_fp16_scheme_converts_all_weights_and_casts_only_input_and_output(optimize):
    original = make_conv_model()
    result = optimize(original, make_samples(**IMAGE_SHAPES), precision="fp16")
    assert len(get_cast_nodes(result.model)) == 2
    assert not get_constant_arrays(result.model, TensorProto.FLOAT)
    assert result.report.evidence == "simulated"
    assert compute_sqnr_db(original, result.model, make_samples(seed=9, **IMAGE_SHAPES)) > 55


def test_fp16_scheme_casts_value_once_for_several_fp32_consumers(optimize):
    original = make_model(
        """g (float[N,64] x) => (float[N,64] p, float[N,64] q) {
            a = MatMul(x, w)
            [keep_p] p = Sin(a)
            [keep_q] q = Cos(a)
        }""",
        w=(64, 64),
    )
    result = optimize(original, make_samples(x=(2, 64)), precision="fp16", keep_float=["keep_*"])
    assert len(get_cast_nodes(result.model)) == 2
    assert get_layer(result, "keep_p").reason == ExclusionReason.KEEP_FLOAT


def test_fp16_scheme_skips_region_without_weighted_operator(optimize):
    original = make_model(
        """g (float[N,64] x) => (float[N,64] y) {
            [isolated] a = Sin(x)
            [boundary] b = Cos(a)
            [layer] y = MatMul(b, w)
        }""",
        w=(64, 64),
    )
    result = optimize(original, make_samples(x=(2, 64)), precision="fp16", keep_float=["boundary"])
    assert get_precisions(result) == {"isolated": "fp32", "boundary": "fp32", "layer": "fp16"}


def test_fp16_scheme_stores_weight_once_for_fp16_and_fp32_consumers(optimize):
    original = make_model(
        """g (float[N,64] x) => (float[N,64] y) {
            a = MatMul(x, w)
            b = Mul(a, large)
            c = Abs(b)
            d = MatMul(c, w)
            e = Div(d, large)
            y = Sin(e)
        }""",
        w=(64, 64),
        large=1e5,
    )
    result = optimize(
        original, make_samples(x=(2, 64)), precision="fp16", skip_rules=AFFINE_FOLDING_RULES
    )
    matrices = [tensor for tensor in result.model.graph.initializer if len(tensor.dims) == 2]
    assert [matrix.data_type for matrix in matrices] == [TensorProto.FLOAT16]


def test_fp16_scheme_converts_reached_branches_and_loops(optimize):
    original = make_model(
        """g (float[2,64] x, bool flag) => (float[2,64] y) {
            a = If(flag) <
                then_branch = t () => (float[2,64] p) { [then] p = MatMul(x, w1) },
                else_branch = e () => (float[2,64] q) { [else] q = MatMul(x, w2) }>
            y = Loop(trip_count, always, a) <body = b (int64 i, bool cond_in, float[2,64] s)
                => (bool cond_out, float[2,64] next) {
                    cond_out = Identity(cond_in)
                    [body] m = MatMul(s, w3)
                    next = Tanh(m)
                }>
        }""",
        w1=(64, 64),
        w2=(64, 64),
        w3=(64, 64),
        trip_count=np.int64(3),
        always=np.True_,
    )
    samples = [
        feed | {"flag": np.array(index % 2 == 0)}
        for index, feed in enumerate(make_samples(x=(2, 64)))
    ]
    result = optimize(original, samples, precision="fp16")
    onnx.checker.check_model(result.model, full_check=True)
    assert {get_precisions(result)[name] for name in ("then", "else", "body")} == {"fp16"}
    assert compute_sqnr_db(original, result.model, samples) > 50

    result = optimize(original, samples[::2], precision="fp16")
    assert get_precisions(result)["then"] == "fp16"
    assert get_precisions(result)["else"] == "fp16 weights"


def test_fp16_scheme_keeps_resize_scales_in_float32(optimize):
    original = make_model(
        """g (float[1,8,12,12] x) => (float[1,8,24,24] y) {
            a = Conv(x, w)
            y = Resize(a, , scales)
        }""",
        w=(8, 8, 1, 1),
        scales=[1.0, 1.0, 2.0, 2.0],
    )
    result = optimize(original, make_samples(**IMAGE_SHAPES), precision="fp16")
    onnx.checker.check_model(result.model, full_check=True)
    assert [array.tolist() for array in get_constant_arrays(result.model, TensorProto.FLOAT)] == [
        [1, 1, 2, 2]
    ]


def test_fp16_scheme_converts_io_types_with_fp16_io(optimize):
    result = optimize(
        make_mlp_model(), make_samples(**TOKEN_SHAPES), precision="fp16", fp16_io=True
    )
    value_infos = [*result.model.graph.input, *result.model.graph.output]
    assert {value_info.type.tensor_type.elem_type for value_info in value_infos} == {
        TensorProto.FLOAT16
    }
    assert not get_cast_nodes(result.model)


def test_fp16_scheme_converts_only_weights_without_fast_fp16(optimize):
    result = optimize(
        make_mlp_model(), make_samples(**TOKEN_SHAPES), precision="fp16", target="cpu"
    )
    assert result.report.summary.plan == "fp16 weights"
    assert result.report.evidence == "target_runtime"
    assert result.report.optimized.size_bytes < 0.55 * result.report.original.size_bytes
