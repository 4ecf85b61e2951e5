import pytest

from worker.passes.harness import SPECULATIVE_RULE_IDS, apply_rules
from worker.passes.random_graphs import generate_random_model


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("is_speculative", [False, True], ids=["default", "speculative"])
def test_rules_preserve_outputs_of_random_graphs(target, is_speculative):
    speculative_rules = SPECULATIVE_RULE_IDS if is_speculative else ()
    applied_rules = set()
    for index in range(100):
        seed = f"{target} {is_speculative} {index}"
        try:
            model = generate_random_model(seed)
            result = apply_rules(model, target=target, speculative_rules=speculative_rules)
        except Exception as error:
            error.add_note(f"in generate_random_model({seed!r})")
            raise
        applied_rules.update(result.applied_rules)
    # The test is vacuous unless many different rules match.
    assert len(applied_rules) >= 25
