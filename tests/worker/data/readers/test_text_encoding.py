import pytest

from worker.assertions import raises_input_error
from worker.data.datasets import BERT_INPUTS


def test_text_encoder_encodes_pair_as_two_segments(load_tokens):
    [record] = load_tokens("premise,hypothesis\na good,bad\n", "s.csv")
    assert record["input_ids"] == [[2, 4, 6, 3, 7, 3]]
    assert record["token_type_ids"] == [[0, 0, 0, 0, 1, 1]]


@pytest.mark.parametrize("header", ["query,text", "question,passage", "query,passage"])
@pytest.mark.parametrize("column_step", [1, -1])
def test_text_encoder_keeps_segment_order_in_any_column_order(load_tokens, header, column_step):
    rows = (header.split(","), ["a good", "bad"])
    [record] = load_tokens("\n".join(",".join(row[::column_step]) for row in rows), "s.csv")
    assert record["input_ids"] == [[2, 4, 6, 3, 7, 3]]


def test_text_encoder_pads_and_truncates_to_static_length(load_tokens):
    inputs = BERT_INPUTS.replace("T]", "5]")
    short_record, long_record = load_tokens("a\na good bad café a", inputs=inputs)
    assert short_record["input_ids"] == [[2, 4, 3, 1, 1]]
    assert short_record["attention_mask"] == [[1, 1, 1, 0, 0]]
    assert long_record["input_ids"] == [[2, 4, 6, 7, 3]]


def test_text_encoder_truncates_to_max_length(load_samples, load_tokens, samples_directory):
    load_tokens("a good bad")
    [sample] = load_samples(samples_directory, BERT_INPUTS, text={"max_length": 4})
    assert sample.load_inputs()["input_ids"].tolist() == [[2, 4, 6, 3]]


def test_text_encoder_creates_empty_cache_for_decoder(load_samples, load_tokens, samples_directory):
    load_tokens("a good")
    inputs = "int64[N,T] input_ids, int64[N,T] position_ids, float[N,2,P,4] past_key"
    [sample] = load_samples(samples_directory, inputs)
    feed = sample.load_inputs()
    assert feed["position_ids"].tolist() == [[0, 1, 2, 3]]
    assert feed["past_key"].shape == (1, 2, 0, 4)


@pytest.mark.parametrize("input_name", ["words", "text"])
def test_text_encoder_feeds_string_input_without_tokenizer(
    load_samples, samples_directory, input_name
):
    (samples_directory / "s.txt").write_text("a, b\nc")
    samples = load_samples(samples_directory, f"string[N,1] {input_name}")
    actual = [sample.load_inputs()[input_name].tolist() for sample in samples]
    assert actual == [[["a, b"]], [["c"]]]


def test_text_encoder_rejects_input_that_text_cannot_feed(load_tokens):
    with raises_input_error("sample_name", "'pixels'"):
        load_tokens("a", inputs="int64[N,T] input_ids, float[N,3] pixels")


def test_text_encoder_rejects_invalid_tokenizer(load_tokens, samples_directory):
    (samples_directory / "tokenizer.json").write_text("{}")
    with raises_input_error("bad_samples", "'tokenizer.json'", "'lines.txt:1'"):
        load_tokens("a")


def test_text_encoder_rejects_missing_tokenizer(load_tokens, samples_directory):
    (samples_directory / "tokenizer.json").unlink()
    with raises_input_error("bad_samples", "no tokenizer.json"):
        load_tokens("a")
