"""One forward pass of one graph per sample."""

from functools import partial

from onnxsmith.data.prediction import Prediction, convert_output
from onnxsmith.data.sample import Sample
from onnxsmith.model.package import MAIN_COMPONENT, Sessions
from onnxsmith.tasks.base import Task, Workload


class SinglePassTask:
    def predict_sample(
        self, sessions: Sessions, sample: Sample, timeout_s: float | None = None
    ) -> Prediction:
        session = sessions[MAIN_COMPONENT]
        feed = session.cast_inputs(sample.load_inputs())
        return [convert_output(output) for output in session.run_inference(feed, timeout_s)]

    def create_workload(self, sessions: Sessions, sample: Sample) -> Workload:
        session = sessions[MAIN_COMPONENT]
        return partial(session.run_inference, session.cast_inputs(sample.load_inputs()))


SINGLE_PASS_TASK: Task = SinglePassTask()
