"""The interface for writing a rewrite rule."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxsmith.passes.base import Exactness, MatchFailure, Phase, Transformation
from onnxsmith.passes.rewrite_context import RewriteContext

__all__ = ["Exactness", "MatchFailure", "Phase", "Rule", "register_rule", "select_node_rules"]

type RewriteFunction = Callable[[ir.Node, RewriteContext], None]


@dataclass(frozen=True, kw_only=True)
class Rule(Transformation):
    """A transformation that the driver applies to one node at a time."""

    # The domain-qualified operators that it matches, or empty to match every operator.
    op_types: frozenset[str]
    apply: RewriteFunction


def register_rule(
    rule_id: str,
    phase: Phase,
    *op_types: str,
    exactness: Exactness | None = None,
    requires_benchmark: bool = False,
    is_speculative: bool = False,
    is_pruning: bool = False,
) -> Callable[[RewriteFunction], Rule]:
    """Return a decorator that turns a rewrite function into a `Rule`.

    The function inspects one node and proposes a rewrite with `context.replace_value`. It never
    modifies the graph itself, so it may return or raise `MatchFailure` at any point. The first
    paragraph of its docstring becomes the rule's summary.

    Args:
        rule_id: The name of the rule in `skip_rules` and in reports.
        phase: The first phase in which the rule runs.
        *op_types: The operators to call the function for. The default is every operator.
        exactness: The largest error that the rule can introduce, or None for a legalization.
        requires_benchmark: Keep the rule's changes only if the model is not slower.
        is_speculative: Keep them only if it is measurably faster. Implies `requires_benchmark`.
        is_pruning: Also apply the rule in branches that no sample covers.
    """

    def create_rule(function: RewriteFunction) -> Rule:
        first_paragraph = (function.__doc__ or "").split("\n\n")[0]
        return Rule(
            id=rule_id,
            summary=" ".join(first_paragraph.split()),
            phase=phase,
            op_types=frozenset(op_types),
            apply=function,
            exactness=exactness,
            requires_benchmark=requires_benchmark or is_speculative,
            is_speculative=is_speculative,
            is_pruning=is_pruning,
        )

    return create_rule


def select_node_rules(transformations: Iterable[Transformation]) -> list[Rule]:
    """Return the rules among `transformations`, without the whole-model passes."""
    return [rule for rule in transformations if isinstance(rule, Rule)]
