import pytest

from worker.builders import make_model, make_samples


@pytest.mark.parametrize(
    "spec",
    [
        {"precision": "fp32"},
        {"precision": "fp16"},
        {"precision": "fp16", "fp16_io": True},
        {"precision": "int8"},
        {"precision": "int4", "budget": {"min_sqnr_db": 10}},
    ],
    ids=["fp32", "fp16", "fp16_io", "int8", "int4"],
)
def test_optimize_keeps_type_denotations(optimize, spec):
    text = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = Relu(a)  y = Identity(b) }"
    model = make_model(text, w=(64, 64))
    model.graph.input[0].type.denotation = "AUDIO"
    model.graph.output[0].type.denotation = "TENSOR"
    result = optimize(model, make_samples(32, x=(4, 64)), **spec)
    assert result.report.changes
    assert result.model.graph.input[0].type.denotation == "AUDIO"
    assert result.model.graph.output[0].type.denotation == "TENSOR"
