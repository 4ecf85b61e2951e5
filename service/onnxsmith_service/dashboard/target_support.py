"""A summary of the nodes that a target does not support, for the job form."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from onnxsmith.reporting import node_map
from onnxsmith.schemas.report import Fallback, Placement

_QUOTED_NAME = re.compile("'[^']*'")


class FallbackGroup(NamedTuple):
    """Fallback nodes with the same remedy or, without one, the same reason."""

    # Pairs of an operator type and its node count, the most frequent first.
    op_type_counts: list[tuple[str, int]]
    node_count: int
    example: Fallback


class TargetSupport(NamedTuple):
    target_name: str
    chart_svg: Markup
    fallback_count: int
    # The largest group is first.
    fallback_groups: list[FallbackGroup]


def summarize_placement(placement: Placement) -> TargetSupport:
    fallbacks = placement.real_fallbacks
    return TargetSupport(
        target_name=placement.target,
        chart_svg=node_map.render_placement_map(placement).svg,
        fallback_count=len(fallbacks),
        fallback_groups=_group_fallbacks(fallbacks),
    )


def _group_fallbacks(fallbacks: Sequence[Fallback]) -> list[FallbackGroup]:
    fallbacks_by_message: dict[str, list[Fallback]] = defaultdict(list)
    for fallback in fallbacks:
        # Messages that differ only in node or tensor names describe the same cause.
        message = _QUOTED_NAME.sub("", fallback.remedy or fallback.reason)
        fallbacks_by_message[message].append(fallback)

    groups = []
    for members in sorted(fallbacks_by_message.values(), key=len, reverse=True):
        op_type_counts = Counter(member.op_type for member in members).most_common()
        groups.append(FallbackGroup(op_type_counts, len(members), example=members[0]))
    return groups
