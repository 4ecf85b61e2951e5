import numpy as np
import pytest

from worker.builders import make_model
from worker.data.datasets import ENCODER_MODEL, collect_sizes, collect_values

ENCODER_FEED = {value.name: np.ones((1, 9), int) for value in ENCODER_MODEL.graph.input}


def make_decoder(token_dim, mask_dim):
    """Build a decoder that runs only if its mask covers both the past and the new tokens."""
    text = f"""g (int64[B,{token_dim}] input_ids, int64[B,{mask_dim}] attention_mask,
        int64[B,{token_dim}] position_ids, float[B,1,past,4] past_key) => (float[B,1,all,4] present)
        <int64[1] head_axis = {{1}}, int64[2] mask_axes = {{1, 3}}> {{
        a = Gather(words, input_ids)  b = Gather(positions, position_ids)  c = Add(a, b)
        k = Unsqueeze(c, head_axis)  keys = Concat<axis=2>(past_key, k)
        m = Cast<to=1>(attention_mask)  n = Unsqueeze(m, mask_axes)  present = Mul(keys, n) }}"""
    return make_model(text, words=(50, 4), positions=(128, 4))


def list_all_samples(splits):
    return splits.search + splits.test + splits.perturbed


def test_perturber_pads_end_of_masks(prepare_splits):
    splits = prepare_splits(ENCODER_MODEL)
    assert collect_values(splits.search + splits.test, "attention_mask") == {1}
    assert collect_values(splits.perturbed, "attention_mask") == {0, 1}
    for sample in splits.perturbed:
        mask = sample.load_inputs()["attention_mask"]
        assert mask[:, 0].all()
        assert (np.diff(mask) <= 0).all()


@pytest.mark.parametrize("source", [None, [ENCODER_FEED]], ids=["synthetic", "real"])
def test_perturber_varies_each_dynamic_axis(prepare_splits, source):
    samples = list_all_samples(prepare_splits(ENCODER_MODEL, source))
    assert len(collect_sizes(samples, "input_ids", 0)) >= 2
    assert len(collect_sizes(samples, "input_ids", 1)) >= 3


def test_perturber_keeps_axis_that_spec_fixes(prepare_splits):
    samples = list_all_samples(prepare_splits(ENCODER_MODEL, shapes={"T": 7}))
    assert collect_sizes(samples, "input_ids", 1) == {7}


@pytest.mark.parametrize(("token_dim", "mask_dim"), [("T", "total"), ("T", "T"), ("1", "total")])
def test_perturber_varies_past_length_including_zero(prepare_splits, token_dim, mask_dim):
    splits = prepare_splits(make_decoder(token_dim, mask_dim))
    for sample in splits.search + splits.test:
        feed = sample.load_inputs()
        past_length = feed["past_key"].shape[2]
        total_length = past_length + feed["input_ids"].shape[1]
        assert feed["attention_mask"].shape[1] == total_length
        assert feed["position_ids"].tolist() == [list(range(past_length, total_length))]
    samples = list_all_samples(splits)
    past_lengths = collect_sizes(samples, "past_key", 2)
    assert len(past_lengths) >= 3
    assert 0 in past_lengths
    assert len(collect_sizes(samples, "past_key", 0)) >= 2


def test_perturber_finds_sizes_when_model_requires_multiples_of_32(prepare_splits):
    model = make_model(
        """g (float[N,3,H,W] x) => (float[N,3,H,W] y) <float[4] scales = {1, 1, 32, 32}> {
        a = MaxPool<kernel_shape=[32, 32], strides=[32, 32]>(x)  b = Resize(a, , scales)
        y = Add(x, b) }"""
    )
    samples = list_all_samples(prepare_splits(model))
    for axis in (2, 3):
        assert len({size for size in collect_sizes(samples, "x", axis) if size % 32 == 0}) >= 3


def test_perturber_sets_flag_to_compared_constant(prepare_splits):
    model = make_model(
        """g (float[N] x, int64 rate) => (float[N] y) <int64 high = {16000}> {
        c = Equal(rate, high)
        y = If(c) <then_branch = t () => (float[N] a) { a = Relu(x) },
                   else_branch = e () => (float[N] b) { b = Neg(x) }> }"""
    )
    splits = prepare_splits(model, [{"x": [1.0], "rate": 8000}])
    assert 16000 in collect_values(splits.perturbed, "rate")
