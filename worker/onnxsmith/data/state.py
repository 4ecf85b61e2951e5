"""Derives samples with realistic state by feeding the original model's state outputs back."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from onnxsmith.data.constant_inputs import find_constant_inputs
from onnxsmith.data.input_semantics import InputSemantics, is_cache
from onnxsmith.data.prediction import Prediction
from onnxsmith.data.sample import Sample
from onnxsmith.data.sample_store import SampleStore
from onnxsmith.data.state_pairs import match_state_outputs
from onnxsmith.model.interface import ModelInput
from onnxsmith.runtimes.base import Feed

logger = logging.getLogger(__name__)

# Derived samples per split.
_MIN_SAMPLE_COUNT = 4
_MAX_SAMPLE_COUNT = 128
_MAX_SPLIT_BYTES = 256 << 20
_MAX_STEP_COUNT = 32
# A cache that grows makes every step slower than the one before it.
_MAX_GROWING_STEP_COUNT = 3
# A state that outgrows a running sum by this factor is diverging, so it is not realistic.
_MAX_GROWTH_FACTOR = 4


class ReferenceRunner(Protocol):
    """Runs the original model and records its outputs."""

    def try_sample(self, sample: Sample, /) -> bool:
        """Run the model on `sample`, and record the outputs if it succeeds.

        Returns:
            Whether the model accepted `sample`.
        """

    def iter_outputs(self, samples: Sequence[Sample], /) -> Iterator[Prediction]:
        """Yield the outputs of each sample, in graph output order.

        Args:
            samples: Samples whose outputs have been recorded.
        """


class _Step(NamedTuple):
    sample: Sample
    next_state: dict[str, np.ndarray]
    # The largest magnitude in the state after the first step of this sequence.
    initial_abs_max: float


class StateFeedback:
    """Pairs the inputs that are constant in `samples` with the outputs that update them."""

    def __init__(
        self,
        model: ir.Model,
        inputs: Sequence[ModelInput],
        semantics: Mapping[str, InputSemantics],
        samples: Sequence[Sample],
        reference: ReferenceRunner,
        scratch: Path,
    ) -> None:
        self._inputs = inputs
        self._semantics = semantics
        self._reference = reference
        self._store = SampleStore(scratch / "state.bin")
        self._output_indices: dict[str, int] = {}
        constant_names = find_constant_inputs(sample.load_inputs() for sample in samples)
        candidates = [
            model_input
            for model_input in inputs
            if model_input.name in constant_names and not semantics[model_input.name].is_mask
        ]
        if not candidates:
            return
        outputs = zip(model.graph.outputs, next(reference.iter_outputs(samples[:1])), strict=False)
        tensors = {
            index: output.values
            for index, (graph_output, output) in enumerate(outputs)
            if isinstance(graph_output.type, ir.TensorType)
        }
        self._output_indices = match_state_outputs(model.graph, candidates, tensors)
        if self._output_indices:
            logger.info("Feeding outputs back to state inputs: %s", self._output_indices)

    def extend_split(self, samples: list[Sample]) -> list[Sample]:
        """Interleave `samples` with derived ones, whose state comes from `samples` alone."""
        if not (self._output_indices and samples):
            return samples
        pairs = zip_longest(samples, self._derive_samples(samples))
        return [sample for pair in pairs for sample in pair if sample]

    def _derive_samples(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        sample_count = min(max(len(samples), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
        step: _Step | None = None
        total_bytes = 0
        for index, sample in enumerate(islice(cycle(samples), sample_count)):
            if step is not None:
                step = self._run_step(step, sample)
            if step is None:
                next_sample = samples[(index + 1) % len(samples)]
                step = self._run_step(self._start_sequence(next_sample), sample)
            if step is None:
                # The other samples may have a different batch size, so use the sample's own state.
                step = self._run_step(self._start_sequence(sample), sample)
            if step is not None:
                yield step.sample
                total_bytes += sum(array.nbytes for array in step.next_state.values())
            if index >= _MIN_SAMPLE_COUNT - 1 and not 0 < total_bytes <= _MAX_SPLIT_BYTES:
                return

    def _start_sequence(self, sample: Sample) -> _Step:
        state = self._get_next_state(sample)
        return _Step(sample, state, _compute_abs_max(state))

    def _get_next_state(self, sample: Sample) -> dict[str, np.ndarray]:
        outputs = next(self._reference.iter_outputs([sample]))
        return {name: outputs[index].values for name, index in self._output_indices.items()}

    def _run_step(self, previous_step: _Step, sample: Sample) -> _Step | None:
        """Run `sample` with the state after `previous_step`. Return None to end the sequence."""
        feed = sample.load_inputs()
        state = previous_step.next_state
        step_count = previous_step.sample.state_step_count + 1
        past_length = _compute_past_length(feed, state)
        if step_count > (_MAX_GROWING_STEP_COUNT if past_length else _MAX_STEP_COUNT):
            return None
        divergence_threshold = _MAX_GROWTH_FACTOR * step_count * previous_step.initial_abs_max
        if 0 < divergence_threshold < _compute_abs_max(state):
            return None
        candidate_feeds = [{**feed, **state}]
        if past_length and (decoder_inputs := self._extend_decoder_inputs(feed, past_length)):
            candidate_feeds.insert(0, {**feed, **decoder_inputs, **state})
        name = f"{sample.name}, with the state after step {step_count}"
        for candidate_feed in candidate_feeds:
            derived_sample = replace(
                self._store.add_sample(name, candidate_feed),
                label=sample.label,
                digest="",
                state_step_count=step_count,
            )
            if self._reference.try_sample(derived_sample):
                next_state = self._get_next_state(derived_sample)
                return _Step(derived_sample, next_state, previous_step.initial_abs_max)
        return None

    def _extend_decoder_inputs(self, feed: Feed, past_length: int) -> dict[str, np.ndarray]:
        """Return the masks, positions and cache flags of `feed` for `past_length` more tokens."""
        decoder_inputs = {}
        for model_input in self._inputs:
            name = model_input.name
            value = feed.get(name)
            if not isinstance(value, np.ndarray) or "encoder" in name:
                continue
            semantics = self._semantics[name]
            shape = model_input.shape
            if semantics.is_mask and shape and not isinstance(shape[-1], int):
                # An additive mask is 0 where a token is visible, and a multiplicative one is 1.
                is_multiplicative = value.dtype.kind != "f" or value.max(initial=0) > 0
                visible_value = is_multiplicative and not semantics.is_padding_mask
                prefix = np.full((*value.shape[:-1], past_length), visible_value, value.dtype)
                decoder_inputs[name] = np.concatenate([prefix, value], axis=-1)
            elif "position" in name.lower() and value.dtype.kind in "iu":
                decoder_inputs[name] = np.asarray(value + past_length, value.dtype)
            elif is_cache(model_input) and value.dtype.kind == "b":
                decoder_inputs[name] = np.ones_like(value)
        return decoder_inputs


def _compute_past_length(feed: Feed, state: Mapping[str, np.ndarray]) -> int:
    """Return the largest growth from an input in `feed` to its `state`, on any axis except 0."""
    growths = (
        new_size - old_size
        for name, array in state.items()
        if "encoder" not in name
        for old_size, new_size in zip(feed[name].shape[1:], array.shape[1:], strict=False)
    )
    return int(max([0, *growths]))


def _compute_abs_max(state: Mapping[str, np.ndarray]) -> float:
    arrays = (array for array in state.values() if array.dtype.kind == "f")
    return max((float(np.abs(array).max(initial=0)) for array in arrays), default=0.0)
