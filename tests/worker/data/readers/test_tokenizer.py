import json

import pytest

from worker.assertions import raises_input_error
from worker.data.datasets import TOKENIZER

LEFT_TRUNCATION = {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0}


@pytest.mark.parametrize(
    ("tokenizer_fields", "config", "sequence_dim", "expected_ids"),
    [
        ({"truncation": LEFT_TRUNCATION}, {}, "T", [2, 6, 7, 3]),
        ({}, {"truncation_side": "left"}, "4", [2, 6, 7, 3]),
        ({}, {"model_max_length": 3}, "T", [2, 4, 3]),
        ({}, {"model_max_length": 1e30}, "T", [2, 4, 6, 7, 3]),
        ({}, {"pad_token": ",", "padding_side": "left"}, "6", [8, 2, 4, 6, 7, 3]),
        ({}, {"pad_token": {"content": "[UNK]"}}, "6", [2, 4, 6, 7, 3, 0]),
    ],
)
def test_load_tokenizer_applies_saved_settings(
    load_tokens, samples_directory, tokenizer_fields, config, sequence_dim, expected_ids
):
    (samples_directory / "tokenizer.json").write_text(json.dumps(TOKENIZER | tokenizer_fields))
    (samples_directory / "tokenizer_config.json").write_text(json.dumps(config))
    [record] = load_tokens("a good bad", inputs=f"int64[N,{sequence_dim}] input_ids")
    assert record["input_ids"] == [expected_ids]


@pytest.mark.parametrize("config", [{"pad_token": "<missing>"}, {"padding_side": "up"}])
def test_load_tokenizer_rejects_invalid_setting(load_tokens, samples_directory, config):
    (samples_directory / "tokenizer_config.json").write_text(json.dumps(config))
    with raises_input_error("bad_samples", *config):
        load_tokens("a", inputs="int64[N,6] input_ids")
