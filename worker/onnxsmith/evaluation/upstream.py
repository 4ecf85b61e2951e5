"""Finds the nearest informative tensors upstream of an output that has no informative value."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxsmith.data.prediction import convert_output
from onnxsmith.data.sample import Sample
from onnxsmith.evaluation.dependence import InputDependence
from onnxsmith.evaluation.signatures import Signature, compute_signature, find_cause
from onnxsmith.graph.randomness import seed_random_nodes
from onnxsmith.model.instrumentation import ActivationCapture
from onnxsmith.runtimes.base import SessionError

# One session returns this many tensors at first and twice as many each time, which bounds memory.
_FIRST_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 512
_SAMPLE_COUNT = 4


class UpstreamSearch:
    """Observes the main graph's tensors upstream of `outputs`, up to informative float tensors."""

    def __init__(
        self,
        model: ir.Model,
        dependence: InputDependence,
        outputs: Sequence[ir.Value],
        samples: Sequence[Sample],
        *,
        check_determinism: bool,
    ) -> None:
        self._model = seed_random_nodes(model)
        self._samples = samples[:_SAMPLE_COUNT]
        self._check_determinism = check_determinism
        self.informative: set[ir.Value] = set()
        # The informative float tensors, at which the search stops.
        self.boundary: dict[ir.Value, ir.DataType] = {}
        observed = set(outputs)
        batch_size = _FIRST_BATCH_SIZE
        while batch := [
            value
            for value in dependence.walk_upstream(outputs, self.boundary.__contains__)
            if value not in observed and value.graph is model.graph and value.name
        ][:batch_size]:
            with suppress(SessionError):  # what cannot be observed counts as uninformative
                self._observe_values(batch)
            observed.update(batch)
            batch_size = min(2 * batch_size, _MAX_BATCH_SIZE)

    def _observe_values(self, values: Sequence[ir.Value]) -> None:
        signatures, float_types = self._run_samples(values, self._samples)
        repeated = signatures
        if self._check_determinism:
            repeated, _ = self._run_samples(values, self._samples[:1])
        for value in values:
            if find_cause(signatures[value]) is None and repeated[value][0] == signatures[value][0]:
                self.informative.add(value)
                if value in float_types:
                    self.boundary[value] = float_types[value]

    def _run_samples(
        self, values: Sequence[ir.Value], samples: Sequence[Sample]
    ) -> tuple[dict[ir.Value, list[Signature]], dict[ir.Value, ir.DataType]]:
        capture = ActivationCapture(self._model, [value.name or "" for value in values])
        signatures: dict[ir.Value, list[Signature]] = {value: [] for value in values}
        float_types = {}
        for sample in samples:
            tensors = capture.capture_activations(sample.load_inputs()).values()
            for value, tensor in zip(values, tensors, strict=True):
                signatures[value].append(compute_signature(convert_output(tensor).values))
                is_optional = isinstance(value.type, ir.OptionalType)
                if isinstance(tensor, np.ndarray) and tensor.dtype.kind == "f" and not is_optional:
                    float_types[value] = ir.DataType.from_numpy(tensor.dtype)
        return signatures, float_types
