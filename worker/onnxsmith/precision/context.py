"""The inputs that every precision scheme shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxsmith.common.deadline import Deadline
from onnxsmith.common.progress import ProgressTracker
from onnxsmith.data.sample import Sample
from onnxsmith.precision.ignored_scope import IgnoredScope
from onnxsmith.schemas.spec import Spec
from onnxsmith.targets import Target


@dataclass(frozen=True, kw_only=True)
class PrecisionContext:
    spec: Spec
    target: Target
    ignored_scope: IgnoredScope
    calibration_samples: Sequence[Sample]
    # The samples whose activations a float format must be able to represent.
    range_samples: Sequence[Sample]
    scratch_directory: Path
    deadline: Deadline
    progress: ProgressTracker
