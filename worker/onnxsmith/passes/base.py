"""The properties that node-level rules and whole-model passes have in common."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Phase(IntEnum):
    """Each phase runs to a fixed point, together with the rules of the earlier phases."""

    CANONICALIZE = 0
    # Precedes folding, which would absorb the constants of a decomposed pattern.
    RECOMPOSE = 1
    FOLD = 2
    RESHAPE = 3
    # Follows the precision conversion, since fusions hide the operators that it converts.
    FUSE = 4


class Exactness(Enum):
    """The largest numerical error that a transformation can introduce."""

    # The same operations on the same operands, so the results are bit-identical.
    EXACT = auto()
    # A few ulps of the largest term, which is a large relative error where terms cancel.
    ROUNDING = auto()
    # An operator whose kernels have only a bounded absolute error where its result is near 0.
    APPROXIMATE_TAILS = auto()


@dataclass(frozen=True, kw_only=True)
class Transformation:
    """A change to a model that `onnxsmith rules` lists and `skip_rules` can disable."""

    # The released name, which appears in `skip_rules` and in reports.
    id: str
    summary: str
    phase: Phase
    # None for a legalization, which the driver applies regardless of the result's consumers.
    exactness: Exactness | None = None
    # Whether its benefit depends on the runtime, so that it is kept only if it is not slower.
    requires_benchmark: bool = False
    # Whether it is often slower, so that it is applied only if it is measurably faster.
    is_speculative: bool = False
    # Whether the runtime does the same at load time, so that it is safe in uncovered branches.
    is_pruning: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelPass(Transformation):
    """A transformation of the whole model, which runs before the node-level rules of its phase."""


class MatchFailure(Exception):  # noqa: N818
    """A rule declines a near match. The message is recorded in the change log."""
