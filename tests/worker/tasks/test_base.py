"""The contract of `Task`, for every task in the registry."""

import numpy as np
import pytest

from onnxsmith.data.sample import Sample
from onnxsmith.model.package import MAIN_COMPONENT
from onnxsmith.runtimes.base import SessionError
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME
from onnxsmith.schemas.registry import TASKS
from worker.builders import make_model

INPUT = np.float32([-1, 2])


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param].load_implementation()


@pytest.fixture
def sessions():
    model = make_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    return {MAIN_COMPONENT: CPU_RUNTIME.create_session(model)}


def test_predict_sample_returns_outputs_in_graph_order(task, sessions):
    (output,) = task.predict_sample(sessions, Sample("sample", lambda: {"x": INPUT}))
    assert output.values.tolist() == [0, 2]


def test_predict_sample_raises_session_error_for_wrong_shape(task, sessions):
    with pytest.raises(SessionError):
        task.predict_sample(sessions, Sample("sample", lambda: {"x": INPUT[:1]}))


def test_create_workload_loads_inputs_once_outside_timed_work(task, sessions):
    feeds = [{"x": INPUT}]
    workload = task.create_workload(sessions, Sample("sample", feeds.pop))
    assert not feeds
    assert np.array_equal(workload(), workload())
