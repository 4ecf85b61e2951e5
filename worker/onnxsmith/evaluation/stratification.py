"""Distributes rare informative samples over the test, calibration and validation splits."""

from collections.abc import Sequence
from dataclasses import replace

from onnxsmith.data.splits import DatasetSplits
from onnxsmith.evaluation.signatures import Signature, find_cause, find_informative_indices

# A target's runtime gets only the first few samples of a split.
_PREFIX_LENGTH = 4


def stratify_samples(
    splits: DatasetSplits, signatures: Sequence[Sequence[Signature]]
) -> DatasetSplits:
    """Swap samples until each split has an informative one for each output, while any are left.

    `signatures` has a row per output, over `splits.search + splits.test`. The test split is served
    first, then calibration, which is the end of `splits.search`, then validation.
    """
    samples = splits.search + splits.test
    search_count = len(splits.search)
    # The index into `samples` at each position.
    order = list(range(len(samples)))
    search_positions, test_positions = order[:search_count], order[search_count:]
    informative_sets = [
        find_informative_indices(row) for row in signatures if find_cause(row) is None
    ]
    # State that was fed back derives from its own split, and a swap would leak it into another.
    has_state = any(sample.state_step_count for sample in samples)
    reserved: set[int] = set()
    for positions in (
        test_positions[:_PREFIX_LENGTH],
        search_positions[search_count // 2 :],
        search_positions[:_PREFIX_LENGTH],
    ):
        donor_positions = search_positions + test_positions
        if has_state:
            is_search = set(positions).isdisjoint(test_positions)
            donor_positions = search_positions if is_search else test_positions
        for informative_indices in sorted(informative_sets, key=len):
            sources = [
                position
                for position in (*positions, *donor_positions)
                if order[position] in informative_indices
            ]
            if sources and sources[0] in positions:
                if not reserved.intersection(sources, positions):
                    reserved.add(sources[0])
                continue
            source = _find_unreserved(sources, reserved)
            destination = _find_unreserved(positions, reserved)
            if source is not None and destination is not None:
                order[source], order[destination] = order[destination], order[source]
                reserved.add(destination)
    reordered = [samples[index] for index in order]
    return replace(splits, search=reordered[:search_count], test=reordered[search_count:])


def _find_unreserved(positions: Sequence[int], reserved: set[int]) -> int | None:
    return next((position for position in positions if position not in reserved), None)
