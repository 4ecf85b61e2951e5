import numpy as np
import pytest

from worker.assertions import raises_input_error
from worker.builders import make_model
from worker.data.datasets import ARRAY_INPUTS, FEATURES, LABEL_BUDGET, LABELS, STACK, TOKEN_IDS

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("inputs", "shape", "spec", "expected_shapes"),
    [
        ("float[N,3] x", (4, 3), {}, [(1, 3)] * 4),
        ("float[N,3] x", (4, 3), {"stacked_samples": False}, [(4, 3)]),
        ("float[N,3] x", (2, 4, 3), {}, [(4, 3)] * 2),
        ("float[1,3] x", (4, 3), {}, [(1, 3)] * 4),
        ("float[2,3] x", (4, 3), {}, [(2, 3)] * 2),
        ("float[2,3] x", (2, 3), {}, [(2, 3)]),
        ("float[3] x", (4, 3), {}, [(3,)] * 4),
        ("float x", (4,), {}, [()] * 4),
        ("float[N] x", (4,), {}, [(4,)]),
        ("float[frames,3] x", (4, 3), {}, [(4, 3)]),
        ("float[frames,3] x", (4, 3), {"stacked_samples": True}, [(1, 3)] * 4),
        ("float[N,T] x", (5,), {}, [(1, 5)]),
    ],
)
def test_unstack_samples_splits_axis_0_only_if_it_indexes_samples(
    load_samples, samples_directory, inputs, shape, spec, expected_shapes
):
    np.save(samples_directory / "data.npy", RNG.random(shape))
    samples = load_samples(samples_directory / "data.npy", inputs, **spec)
    assert [sample.load_inputs()["x"].shape for sample in samples] == expected_shapes


def test_unstack_samples_keeps_batches_from_several_files(load_samples, samples_directory):
    for index in range(2):
        np.savez(samples_directory / f"{index}.npz", x=RNG.random((4, 3)))
    samples = load_samples(samples_directory)
    assert [sample.load_inputs()["x"].shape for sample in samples] == [(4, 3)] * 2


def test_unstack_samples_keeps_batch_when_model_rejects_one_row(optimize):
    text = "g (float[N,3] x) => (float[2,6] y) <int64[2] s = {2, 6}> { y = Reshape(x, s) }"
    summary = optimize(make_model(text), {"x": RNG.random((4, 3))}).report.samples
    assert summary.generated is False
    assert summary.search + summary.held_out == 1


def test_unstack_samples_repeats_input_without_batch_axis(load_samples):
    stack = {"x": FEATURES[:, 0], "rate": np.array(8000)}
    samples = load_samples(stack, "float[N,3] x, int64 rate")
    assert [sample.load_inputs()["rate"] for sample in samples] == [8000] * 11


@pytest.mark.parametrize(
    ("arrays", "code", "fragments"),
    [
        ({"x": FEATURES, "ids": TOKEN_IDS[:9]}, "sample_shape", ["11 samples", "[9, 1, 4]"]),
        (STACK | {"label": LABELS[:5]}, "bad_labels", ["11 samples", "5 labels"]),
    ],
)
def test_unstack_samples_rejects_unequal_counts(
    load_samples, samples_directory, arrays, code, fragments
):
    np.savez(samples_directory / "bad.npz", **arrays)
    with raises_input_error(code, "bad.npz", *fragments):
        load_samples(samples_directory, ARRAY_INPUTS, budget=LABEL_BUDGET)


def test_unstack_samples_rejects_stack_over_count_limit(load_samples, samples_directory):
    np.savez_compressed(samples_directory / "a.npz", x=np.zeros((200_001, 3), np.float16))
    with raises_input_error("over_limit", "'a.npz'", "ONNXSMITH_MAX_SAMPLES"):
        load_samples(samples_directory)
