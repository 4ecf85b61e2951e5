"""A greedy worklist driver that applies rules to a model until it reaches a fixed point."""

import logging
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils, shape_inference
from onnxsmith.graph.graph_utils import NameGenerator
from onnxsmith.graph.metadata import BRANCH_LABEL
from onnxsmith.passes.base import Exactness, MatchFailure, ModelPass
from onnxsmith.passes.change_log import ChangeLog
from onnxsmith.passes.exactness.error_propagation import ErrorPropagationAnalysis
from onnxsmith.passes.rewrite_context import OpsetMatchFailure, RewriteContext
from onnxsmith.passes.rule import Rule
from onnxsmith.schemas.report import Change
from onnxsmith.targets import Target

logger = logging.getLogger(__name__)

_MAX_ITERATION_COUNT = 16
# A rule is assumed not to terminate after this many changes per node, plus a base for tiny graphs.
_MAX_CHANGES_PER_NODE = 30
_BASE_MAX_CHANGE_COUNT = 300
_MAX_ERROR_MESSAGE_LENGTH = 200


class RuleError(Exception):
    """The rule `rule_id` raised an exception, did not terminate or produced an incorrect model."""

    def __init__(self, rule_id: str, cause: str) -> None:
        super().__init__(rule_id, cause)
        self.rule_id = rule_id
        self.cause = cause


@dataclass
class TrackedModel:
    """A model together with the log of the changes that produced it."""

    model: ir.Model
    # How many more bytes of constants the rules may add, for example by copying shared weights.
    max_growth_bytes: int
    change_log: ChangeLog = field(default_factory=ChangeLog)

    def copy(self) -> TrackedModel:
        return TrackedModel(self.model.clone(), self.max_growth_bytes, self.change_log.copy())

    def track_pass_result(
        self, model_pass: ModelPass, model: ir.Model, reason: str
    ) -> TrackedModel:
        """Return `model`, the result of `model_pass`, with an extended copy of the change log."""
        logger.debug("Applied pass %s: %s", model_pass.id, reason)
        change_log = self.change_log.copy()
        change_log.changes.append(
            Change(rule=model_pass.id, reason=reason, origins=[], before=[], after=[])
        )
        return TrackedModel(model, self.max_growth_bytes, change_log)


@dataclass(frozen=True)
class GreedyRewriteDriver:
    target: Target
    # Branch labels and node names that no input covered, so that a change cannot be verified.
    uncovered_branches: Collection[str]
    # Branches that only perturbed samples covered, so that benchmarks do not measure a change.
    unbenchmarked_branches: Collection[str] = ()
    # Stops at this length of the change log, so that bisection can find an incorrect change.
    max_rewrites: int | None = None

    def can_rewrite(self, tracked_model: TrackedModel) -> bool:
        """Return whether `max_rewrites` permits another change to `tracked_model`."""
        change_count = len(tracked_model.change_log.changes)
        return self.max_rewrites is None or change_count < self.max_rewrites

    def is_node_covered(self, node: ir.Node) -> bool:
        if not self.uncovered_branches:
            return True
        return not any(name in self.uncovered_branches for name in graph_utils.get_origins(node))

    def apply_rules(
        self,
        tracked_model: TrackedModel,
        rules: Sequence[Rule],
        new_rules: Sequence[Rule] | None = None,
    ) -> None:
        """Apply `rules` to `tracked_model` in place, until none matches.

        Args:
            tracked_model: The model to rewrite, and the log that receives the changes.
            rules: The rules, in the order in which they are tried at each node.
            new_rules: If the model is already at a fixed point of some `rules`, the remaining
                ones. The others then run only after one of these has made a change.

        Raises:
            RuleError: A rule raised an exception or did not terminate.
        """
        graph = tracked_model.model.graph
        change_log = tracked_model.change_log
        initial_change_count = len(change_log.changes)
        all_rule_index = _RuleIndex(rules)
        first_rule_index = all_rule_index if new_rules is None else _RuleIndex(new_rules)
        rewriter = _ModelRewriter(self, tracked_model, rules)
        for iteration in range(_MAX_ITERATION_COUNT):
            previous_change_count = len(change_log.changes)
            rewriter.run_iteration(first_rule_index if iteration == 0 else all_rule_index)
            # In the very first iteration, the types downstream of a node are not inferred yet.
            were_types_known = iteration > 0 or new_rules is not None
            if len(change_log.changes) == previous_change_count and were_types_known:
                break
            graph_utils.sort_topologically(graph)
        logger.debug(
            "Applied %d rewrites; %d matches are declined",
            len(change_log.changes) - initial_change_count,
            len(change_log.declined),
        )


class _RuleIndex:
    """A cached lookup of the rules that match an operator."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._cache: dict[tuple[str, bool], list[Rule]] = {}

    def get_rules(self, op_name: str, *, is_benchmarked: bool) -> list[Rule]:
        key = (op_name, is_benchmarked)
        rules = self._cache.get(key)
        if rules is None:
            rules = [rule for rule in self._rules if not rule.op_types or op_name in rule.op_types]
            if not is_benchmarked:
                rules = [rule for rule in rules if not rule.requires_benchmark]
            self._cache[key] = rules
        return rules


class _ModelRewriter:
    """The state of one call of `GreedyRewriteDriver.apply_rules`."""

    # Both are reset in each iteration.
    _pass_cache: dict[Hashable, Any]
    _error_analysis: ErrorPropagationAnalysis

    def __init__(
        self, driver: GreedyRewriteDriver, tracked_model: TrackedModel, rules: Sequence[Rule]
    ) -> None:
        self._driver = driver
        self._tracked_model = tracked_model
        self._model = tracked_model.model
        self._change_log = tracked_model.change_log
        self._pruning_rule_index = _RuleIndex([rule for rule in rules if rule.is_pruning])
        self._name_generator = NameGenerator.from_model(self._model)
        node_count = sum(1 for _ in graph_utils.iter_nodes(self._model.graph))
        max_new_change_count = _BASE_MAX_CHANGE_COUNT + _MAX_CHANGES_PER_NODE * node_count
        self._max_change_count = len(self._change_log.changes) + max_new_change_count

    def run_iteration(self, rule_index: _RuleIndex) -> None:
        """Visit every node once, including the nodes that rules add meanwhile."""
        self._pass_cache = {}
        self._error_analysis = ErrorPropagationAnalysis(self._model.graph)
        with np.errstate(all="ignore"):
            self._rewrite_graph(self._model.graph, rule_index, is_benchmarked=True)

    def _rewrite_graph(
        self, graph: ir.Graph, rule_index: _RuleIndex, *, is_benchmarked: bool
    ) -> None:
        is_graph_covered = rule_index is not self._pruning_rule_index
        worklist = deque(graph)
        while worklist:
            node = worklist.popleft()
            if node.graph is not graph:
                continue  # An earlier rewrite removed it.
            for _, body in graph_utils.get_subgraphs(node):
                shape_inference.declare_body_inputs(node)
                self._rewrite_subgraph(body, rule_index, is_benchmarked=is_benchmarked)
            shape_inference.infer_node(node, self._model.opset_imports)

            is_covered = is_graph_covered and self._driver.is_node_covered(node)
            node_rule_index = rule_index if is_covered else self._pruning_rule_index
            op_name = graph_utils.get_op_name(node)
            rules = node_rule_index.get_rules(op_name, is_benchmarked=is_benchmarked)
            if rules and self._driver.can_rewrite(self._tracked_model):
                new_nodes = self._rewrite_node(node, rules, is_covered=is_covered)
                worklist.extendleft(reversed(new_nodes))

    def _rewrite_subgraph(
        self, body: ir.Graph, rule_index: _RuleIndex, *, is_benchmarked: bool
    ) -> None:
        label = BRANCH_LABEL.get(body)
        if label in self._driver.uncovered_branches:
            rule_index = self._pruning_rule_index
        elif label in self._driver.unbenchmarked_branches:
            is_benchmarked = False
        self._rewrite_graph(body, rule_index, is_benchmarked=is_benchmarked)

    def _rewrite_node(
        self, node: ir.Node, rules: Sequence[Rule], *, is_covered: bool
    ) -> list[ir.Node]:
        """Apply the first of `rules` that matches `node`, and return the nodes that it added."""
        context = RewriteContext(
            self._model, self._name_generator, node, self._driver.target, self._pass_cache
        )
        for rule in rules:
            new_nodes = self._try_rule(rule, context, is_covered=is_covered)
            if new_nodes is None:
                continue
            change_count = len(self._change_log.changes)
            if change_count > self._max_change_count:
                cause = f"it reached no fixed point after {change_count:,} changes"
                raise RuleError(rule.id, cause)
            return new_nodes
        return []

    def _try_rule(
        self, rule: Rule, context: RewriteContext, *, is_covered: bool
    ) -> list[ir.Node] | None:
        """Return the nodes that `rule` added, or None if it did not match or was declined."""
        node_name = context.root_node.name or ""
        try:
            rule.apply(context.root_node, context)
            if context.reason is None:
                context.discard_changes()
                return None
            self._check_exactness(rule, context, is_covered=is_covered)
            growth_bytes = context.estimate_growth_bytes()
            if growth_bytes > self._tracked_model.max_growth_bytes:
                raise MatchFailure(f"it would add {growth_bytes:,} bytes of constants")
            change, new_nodes = context.commit_changes(rule.id)
            self._error_analysis.record_rewrite(new_nodes, context.replacements)
        except MatchFailure as failure:
            context.discard_changes()
            self._change_log.declined[rule.id, node_name] = str(failure)
            if isinstance(failure, OpsetMatchFailure):
                self._change_log.requested_opsets.add(failure.min_opset)
            return None
        except MemoryError:
            raise
        except Exception as error:
            message = str(error)[:_MAX_ERROR_MESSAGE_LENGTH]
            cause = f"it raised {type(error).__name__} at '{node_name}': {message}"
            raise RuleError(rule.id, cause) from error
        self._tracked_model.max_growth_bytes -= growth_bytes
        self._change_log.declined.pop((rule.id, node_name), None)
        self._change_log.changes.append(change)
        return new_nodes

    def _check_exactness(self, rule: Rule, context: RewriteContext, *, is_covered: bool) -> None:
        """Decline an inexact rewrite that cannot be verified, or whose error is amplified."""
        if rule.exactness is None or rule.exactness is Exactness.EXACT or context.is_exact:
            return
        if not is_covered:
            raise MatchFailure(
                "it would change rounding where no real or perturbed sample can verify it"
            )
        for value in context.get_recomputed_values():
            amplifier = self._error_analysis.find_amplifier(value, rule.exactness)
            if amplifier is not None:
                raise MatchFailure(
                    f"it would change rounding, which the {amplifier.op_type} "
                    f"'{amplifier.name}' amplifies"
                )
