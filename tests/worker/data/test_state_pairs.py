import numpy as np
import onnx_ir as ir
import pytest

from onnxsmith.data.state_pairs import match_state_outputs
from onnxsmith.model.interface import get_model_inputs
from worker.builders import make_model, run_model


@pytest.mark.parametrize(
    ("graph_text", "expected"),
    [
        (
            """g (float[1,1,4] x, float[1,1,4] a, float[1,1,4] b)
                => (float[1,1,4] p, float[1,1,4] q, float[1,1,4] r) {
                all, r, q = LSTM<hidden_size=4>(x, w, w, , , a, b) p = Squeeze(all, start) }""",
            {"a": 2, "b": 1},
        ),
        (
            """g (float[1,1,4] x, float[1,1,4] a, float[1,1,4] b)
                => (float[1,1,4] p, float[1,1,4] q, float[1,1,4] r) {
                first = Concat<axis=0>(a, x) r = Identity(x)
                mean = ReduceMean<axes=[0]>(first) hidden = Tanh(mean)
                second = Concat<axis=0>(b, hidden) q = Identity(hidden)
                total = ReduceMean<axes=[0]>(second) p = Tanh(total) }""",
            {"a": 2, "b": 1},
        ),
        (
            """g (float[1,1,4] x, float[1,1,4] h_in) => (float[1,1,4] y, float[1,1,4] h_out) {
                y = Add(x, h_in) h_out = Tanh(y) }""",
            {"h_in": 1},
        ),
        ("g (float[1,1,4] x, float[1,1,1] a) => (float[1,1,4] y) { y = Add(x, a) }", {}),
    ],
    ids=["lstm", "buffers", "names", "no_compatible_output"],
)
def test_match_state_outputs_returns_updating_output(graph_text, expected):
    proto = make_model(graph_text, w=(1, 16, 4), start=np.array([0]))
    model = ir.from_proto(proto)
    inputs = get_model_inputs(model)
    feed = {model_input.name: np.zeros(model_input.shape, np.float32) for model_input in inputs}
    outputs = dict(enumerate(run_model(proto, feed)))
    assert match_state_outputs(model.graph, inputs[1:], outputs) == expected
