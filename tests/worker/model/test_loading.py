"""Every model that ONNX Runtime runs is accepted, and keeps its outputs."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

from onnxsmith.reporting.markdown import render_markdown
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME
from worker import builders
from worker.model.examples import FEED, SIGNATURE


def parse_model(text, imports='"": 17', ir_version=10):
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>{text}")


def make_ir3_model(opset):
    text = """g (float[N,3] x, float[3] w) => (float[N,3] y) <float[3] w = {1, 2, 3}> {
        a = Mul(x, w)  b = Unsqueeze<axes=[0]>(a)  c = Clip<min=-5.0, max=9.0>(b)
        d = Softmax<axis=1>(c)  y = Squeeze<axes=[0]>(d) }"""
    return parse_model(text, f'"": {opset}', ir_version=3)


def make_function_model(function_opset):
    text = f"""{SIGNATURE} {{ a = my.Scaled<k=2.0>(x)  y = my.Scaled(a) }}
        <domain: "my", opset_import: ["": {function_opset}]>
        Scaled <k: float = 3.0> (p) => (q) {{ k = Constant<value_float: float = @k>()
            q = Mul(p, k) }}"""
    return parse_model(text, '"": 17, "my": 1')


def make_sparse_model():
    model = builders.make_model(SIGNATURE + "{ y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7]), "w")
    indices = numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    return model


def make_unsorted_model():
    model = builders.make_model(SIGNATURE + "{ a = Relu(x)  y = Neg(a) }")
    model.graph.node.reverse()
    return model


def make_non_utf8_model():
    text = SIGNATURE + "{ [node] AAAA = Relu(x)  BBBB = Neg(AAAA)  y = Abs(BBBB) }"
    serialized = builders.make_model(text).SerializeToString()
    for placeholder, name in {b"node": "节点", b"AAAA": "输入", b"BBBB": "输出"}.items():
        serialized = serialized.replace(placeholder, name.encode("gbk"))
    return onnx.load_from_string(serialized)


ML_IMPORTS = '"": 17, "ai.onnx.ml": 3'
MODELS_AND_FEEDS = {
    "ir3_opset_7": (make_ir3_model(7), FEED),
    "ir3_opset_10": (make_ir3_model(10), FEED),
    "function": (make_function_model(17), FEED),
    "function_with_different_opset": (make_function_model(16), FEED),
    "sparse_initializer": (make_sparse_model(), FEED),
    "unsorted_nodes": (make_unsorted_model(), FEED),
    "ai_onnx_domain": (parse_model(SIGNATURE + "{ y = Relu(x) }", '"ai.onnx": 17'), FEED),
    "non_utf8_names": (make_non_utf8_model(), FEED),
    "string_constants": (
        parse_model(
            """g (string[N] x) => (string[M] y, string z) { z = Constant<value_string="é">()
            c = Constant<value_strings=["thé", ""]>()  y = Concat<axis=0>(x, c) }"""
        ),
        {"x": np.array(["café"], object)},
    ),
    "input_as_output": (parse_model("g (float[N,3] x) => (float[N,3] x) {}"), FEED),
    "initializer_as_output": (
        parse_model(
            "g (float[N,3] x) => (float[N,3] y, float w) <float w = {2}> { y = Mul(x, w) }"
        ),
        FEED,
    ),
    "unranked_input": (parse_model("g (float[] x) => (float[] y) { y = Relu(x) }"), FEED),
    "overridden_initializer": (
        parse_model(
            "g (float[N,3] x, float w) => (float[N,3] y) <float w = {1}> { y = Mul(x, w) }"
        ),
        FEED | {"w": np.array(5, np.float32)},
    ),
    "if_inside_loop": (
        parse_model(
            """g (float[N,3] x) => (float[N,3] y) <int64 n = {3}, float zero = {0}> {
            y = Loop(n, , x) <
                body = b (int64 i, bool cond_in, float[N,3] v) => (bool cond, float[N,3] w) {
                cond = Identity(cond_in)  s = ReduceSum<keepdims=0>(v)  c = Greater(s, zero)
                w = If(c) <then_branch = t () => (float[N,3] r) { r = Sub(zero, v) },
                           else_branch = e () => (float[N,3] r) { r = Add(v, x) }> }> }"""
        ),
        FEED,
    ),
    "omitted_optional_input": (
        parse_model(
            """g (float[N,3] x, optional(float[3]) b) => (float[N,3] y) {
            c = OptionalHasElement(b)
            y = If(c) <then_branch = t () => (float[N,3] r) { v = OptionalGetElement(b)
                           r = Add(x, v) },
                       else_branch = e () => (float[N,3] s) { s = Neg(x) }> }"""
        ),
        FEED,
    ),
    "map_output": (
        parse_model(
            """g (float[N,3] x) => (seq(map(string, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b", "c"]>(x) }""",
            ML_IMPORTS,
        ),
        FEED,
    ),
    "map_input": (
        parse_model(
            """g (map(string, float) x) => (float[1,2] y) {
            y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x) }""",
            ML_IMPORTS,
        ),
        {"x": {"b": 2.0}},
    ),
    "contrib_operator": (
        builders.make_model(SIGNATURE + "{ y = com.microsoft.QuickGelu(x) }"),
        FEED,
    ),
}


@pytest.mark.parametrize("sample_source", ["real", "synthetic"])
@pytest.mark.parametrize("case", MODELS_AND_FEEDS)
def test_optimize_preserves_outputs_of_unusual_model(optimize, caplog, case, sample_source):
    model, feed = MODELS_AND_FEEDS[case]
    result = optimize(model, [feed] if sample_source == "real" else None)
    assert result.report.rolled_back == []
    assert caplog.text == ""
    assert result.model.graph.output == model.graph.output
    np.testing.assert_equal(builders.run_model(result.model, feed), builders.run_model(model, feed))


def test_optimize_verifies_random_model_and_keeps_it_random(optimize):
    model = builders.make_model(SIGNATURE + "{ n = RandomNormalLike(x)  y = Add(x, n) }")
    result = optimize(model)
    assert result.report.summary.sqnr_db > 70
    session = CPU_RUNTIME.create_session(result.model)
    assert not np.array_equal(session.run_inference(FEED), session.run_inference(FEED))


def test_markdown_escapes_control_characters_in_names(optimize):
    model = builders.make_model(SIGNATURE + "{ y = Relu(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "y\x1b[2J\x07"
    text = render_markdown(optimize(model).report)
    assert "y\\x1b" in text
    assert not {"\x1b", "\x07"}.intersection(text)
