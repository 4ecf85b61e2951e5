from worker import builders
from worker.assertions import raises_input_error


def make_relu_model(shape):
    dims = ",".join(map(str, shape))
    return builders.make_model(f"g (float[{dims}] x) => (float[{dims}] y) {{ y = Relu(x) }}")


def test_optimize_rejects_input_above_maximum_rank(optimize):
    with raises_input_error("over_limit", "'x'", "70"):
        optimize(make_relu_model([1] * 70))


def test_optimize_accepts_input_of_rank_40(optimize):
    assert optimize(make_relu_model([1] * 39 + [2])).report.status == "verified"
