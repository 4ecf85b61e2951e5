"""The interface that every task implements."""

from collections.abc import Callable
from typing import Protocol

from onnxsmith.data.prediction import Prediction
from onnxsmith.data.sample import Sample
from onnxsmith.model.package import Sessions

# One timed unit of work, with its inputs already loaded.
type Workload = Callable[[], object]


class Task(Protocol):
    """Register an implementation in `schemas.registry.TASKS`."""

    def predict_sample(
        self, sessions: Sessions, sample: Sample, timeout_s: float | None = None
    ) -> Prediction:
        """Compute the outputs that the metrics compare.

        Args:
            sessions: A session for each component of the model.
            sample: The inputs.
            timeout_s: The time limit for each run of a session.

        Raises:
            SessionError: A run failed or exceeded `timeout_s`.
        """

    def create_workload(self, sessions: Sessions, sample: Sample) -> Workload:
        """Return the work that a benchmark times for `sample`."""
