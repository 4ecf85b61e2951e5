import pytest

from worker.assertions import raises_input_error
from worker.builders import make_model
from worker.data.datasets import ENCODER_MODEL, collect_sizes, collect_values


@pytest.fixture
def generate_samples(prepare_splits):
    def generate_samples(model):
        splits = prepare_splits(model)
        return splits.search + splits.test

    return generate_samples


def test_generator_draws_token_ids_from_their_embedding_tables(generate_samples):
    samples = generate_samples(ENCODER_MODEL)
    token_ids = collect_values(samples, "input_ids")
    assert token_ids <= set(range(300))
    assert len(token_ids) > 100
    assert collect_values(samples, "token_type_ids") == {0, 1}


def test_generator_uses_text_line_height_for_ocr_model(generate_samples):
    model = make_model(
        """g (float[N,3,H,W] x) => (float[N,3,W] y) <int64[1] rows = {2}> {
        a = MaxPool<kernel_shape=[48, 1], strides=[48, 1], ceil_mode=1>(x)
        y = Squeeze(a, rows) }"""
    )
    assert collect_sizes(generate_samples(model), "x", 2) == {48}


def test_generator_keeps_values_in_model_domain(generate_samples):
    samples = generate_samples(make_model("g (float[N,9] x) => (float[N,9] y) { y = Log(x) }"))
    assert min(collect_values(samples, "x")) > 0


def test_generator_requires_real_sample_when_every_candidate_fails(generate_samples):
    text = "g (float[N] x) => (float[7,1009] y) <int64[2] s = {7, 1009}> { y = Reshape(x, s) }"
    with raises_input_error("samples_needed", "Reshape", "real sample"):
        generate_samples(make_model(text))


def test_generator_rejects_input_over_size_limit(optimize):
    model = make_model("g (float[99999,99999] x) => (float[A,B] y) { y = Relu(x) }")
    with raises_input_error("over_limit", "ONNXSMITH_MAX_SAMPLE_MB"):
        optimize(model)
