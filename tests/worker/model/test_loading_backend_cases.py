"""ONNX's backend test cases for unusual operators and types, with samples in its .pb format."""

import warnings
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from worker import builders

CASE_NAMES_BY_MODULE = {
    "ai_onnx_ml.label_encoder": "ai_onnx_ml_label_encoder_string_int",
    "bitwiseand": "bitwise_and_i32_2d",
    "cast": "cast_FLOAT_to_BFLOAT16 cast_FLOAT8E4M3FN_to_FLOAT cast_INT4_to_FLOAT",
    "constant": "constant",
    "constantofshape": "constantofshape_int_shape_zero",
    "dynamicquantizelinear": "dynamicquantizelinear dynamicquantizelinear_expanded",
    "identity": "identity_sequence identity_opt",
    "if_": "if if_seq if_opt",
    "layernormalization": "layer_normalization_2d_axis1_expanded",
    "loop": "loop11 loop13_seq",
    "lstm": "lstm_with_peepholes",
    "nonmaxsuppression": "nonmaxsuppression_two_classes",
    "nonzero": "nonzero_example",
    "reshape": "reshape_allowzero_reordered",
    "resize": "resize_upsample_scales_cubic",
    "scan": "scan_sum scan9_sum",
    "sequence_map": "sequence_map_add_2_sequences",
    "slice": "slice_neg_steps",
    "string_split": "string_split_basic",
    "stringnormalizer": "strnormalizer_nostopwords_nochangecase",
    "topk": "top_k_smallest",
    "unique": "unique_sorted_with_axis",
}
CASE_NAMES = " ".join(CASE_NAMES_BY_MODULE.values()).split()


@pytest.fixture(scope="module")
def cases_by_name():
    # Importing a module registers its cases. `collect_testcases` would build all two thousand.
    with warnings.catch_warnings(action="ignore"):
        for module_name in CASE_NAMES_BY_MODULE:
            import_module(f"{node_cases.__name__}.{module_name}")
    return {case.name.removeprefix("test_"): case for case in node_cases._NodeTestCases}


def convert_to_feed_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if isinstance(value, list) else np.asarray(value)


def convert_to_proto(graph_input, value):
    if graph_input.type.HasField("optional_type"):
        return numpy_helper.from_optional(value)
    if isinstance(value, list):
        return numpy_helper.from_list(value)
    return numpy_helper.from_array(value)


@pytest.mark.parametrize("sample_source", ["real", "synthetic"])
@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_optimize_preserves_outputs_of_backend_case(
    optimize, cases_by_name, input_directory, case_name, sample_source
):
    case = cases_by_name[case_name]
    model = case.model
    input_values, _ = case.data_sets[0]
    feed = {}
    for index, (graph_input, value) in enumerate(zip(model.graph.input, input_values, strict=True)):
        feed[graph_input.name] = convert_to_feed_value(value)
        proto = convert_to_proto(graph_input, feed[graph_input.name])
        (input_directory / f"input_{index}.pb").write_bytes(proto.SerializeToString())

    result = optimize(model, input_directory if feed and sample_source == "real" else None)

    assert result.report.rolled_back == []
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output
    actual_outputs = builders.run_model(result.model, feed, optimize=True)
    expected_outputs = builders.run_model(model, feed)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        if isinstance(expected, np.ndarray) and "float" in expected.dtype.name:
            assert actual.dtype == expected.dtype
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), rtol=1e-5, atol=1e-6, strict=True
            )
        else:
            np.testing.assert_equal(actual, expected)
