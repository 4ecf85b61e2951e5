"""Inputs that are zero, constant or empty in every sample."""

import numpy as np
import pytest

from worker.builders import compute_sqnr_db, make_model, make_samples, run_model


def add_constant_inputs(feeds, fill_value=0.0, **shapes):
    arrays = {name: np.full(shape, fill_value, np.float32) for name, shape in shapes.items()}
    return [feed | arrays for feed in feeds]


def test_state_feedback_derives_state_within_each_split(prepare_splits):
    """Sample i sets element i of the accumulator, so a state shows which samples it came from."""
    model = make_model("g (float[12] x, float[12] s) => (float[12] y) { y = Add(x, s) }")
    feeds = add_constant_inputs([{"x": row} for row in np.eye(12, dtype=np.float32)], s=12)
    splits = prepare_splits(model, feeds)
    for split in (splits.search, splits.test):
        split_feeds = [sample.load_inputs() for sample in split]
        input_sum = sum(feed["x"] for feed in split_feeds)
        state_sum = sum(feed["s"] for feed in split_feeds)
        assert not state_sum[input_sum == 0].any()
        assert max(feed["s"].sum() for feed in split_feeds) >= 4
    summary = splits.summarize_samples()
    assert (summary.search, summary.held_out) == (9, 3)


def test_state_feedback_extends_mask_and_positions_with_empty_cache(prepare_splits):
    model = make_model(
        """g (float[1,S,4] x, float[1,T] mask, int64[1,S] position_ids, float[1,P,4] past)
            => (float[1,1,4] y, float[1,T,4] present) {
            present = Concat<axis=1>(past, x) row = Unsqueeze(mask, start) y = MatMul(row, present)
        }""",
        start=np.array([0]),
    )
    decoder_inputs = {"mask": np.ones((1, 3), np.float32), "position_ids": np.arange(3)[None]}
    feeds = [feed | decoder_inputs for feed in make_samples(8, x=(1, 3, 4))]
    splits = prepare_splits(model, add_constant_inputs(feeds, past=(1, 0, 4)))
    test_feeds = [sample.load_inputs() for sample in splits.test]
    assert {feed["past"].shape[1] for feed in test_feeds} == {0, 3, 6, 9}
    assert all(feed["position_ids"][0, 0] == feed["past"].shape[1] for feed in test_feeds)


def test_state_feedback_restarts_sequence_when_state_diverges(prepare_splits):
    model = make_model(
        "g (float[8] x, float[8] s) => (float[8] y) { a = Mul(s, gain) y = Add(x, a) }", gain=3.0
    )
    splits = prepare_splits(model, add_constant_inputs(make_samples(32, x=8), s=8))
    state_abs_max = max(np.abs(sample.load_inputs()["s"]).max() for sample in splits.search)
    assert 0 < state_abs_max < 100


def make_conditioned_model(outputs):
    return make_model(
        f"""g (float[1,16,8] x, float[1,32,8] s) => ({outputs}) {{
            a = Conv(x, w1) b = Conv(s, w2) total = Add(a, b) t = Relu(total) y = Conv(t, w3)
        }}""",
        w1=(32, 16, 1),
        w2=(32, 32, 1),
        w3=(8, 32, 1),
    )


@pytest.mark.parametrize("fill_value", [0.0, 0.01])
def test_int8_keeps_accuracy_when_state_is_fed_back(optimize, fill_value):
    original = make_conditioned_model("float[1,8,8] y, float[1,32,8] t")
    feeds = add_constant_inputs(make_samples(24, scale=5, x=(1, 16, 8)), fill_value, s=(1, 32, 8))
    result = optimize(original, feeds, precision="int8", target="cpu")
    streaming_feeds = []
    state = feeds[0]["s"]
    for feed in make_samples(6, scale=5, seed=7, x=(1, 16, 8)):
        streaming_feeds.append(feed | {"s": state})
        state = run_model(original, streaming_feeds[-1])[1]
    assert compute_sqnr_db(original, result.model, streaming_feeds) > 20
    assert result.operators["QuantizeLinear"]


@pytest.mark.parametrize("fill_value", [0.0, 0.01])
def test_int8_keeps_accuracy_when_constant_input_has_no_output(optimize, fill_value):
    original = make_conditioned_model("float[1,8,8] y")
    feeds = add_constant_inputs(make_samples(24, scale=5, x=(1, 16, 8)), fill_value, s=(1, 32, 8))
    result = optimize(original, feeds, precision="int8", target="cpu")
    varied_feeds = make_samples(4, scale=3, seed=7, x=(1, 16, 8), s=(1, 32, 8))
    assert compute_sqnr_db(original, result.model, varied_feeds) > 20
    assert result.operators["QuantizeLinear"]
