"""If-conversion."""

from worker.targets.helpers import (
    IMAGE_SAMPLES,
    get_applied_rules,
    list_fallback_op_types,
    make_if_model,
)


def test_if_as_where_declines_branch_with_guarded_gather(optimize_without_plugins):
    pool = "MaxPool<kernel_shape=[2,2]>"
    else_body = f"i = Cast<to=7>(m) g = Gather(table, i) s = Add(x, g) q = {pool}(s)"
    original = make_if_model(f"p = {pool}(x)", else_body, table=(4,))
    result = optimize_without_plugins(original, IMAGE_SAMPLES, target="qnn")
    assert "If" in list_fallback_op_types(result)
    assert "if_as_where" not in get_applied_rules(result)
