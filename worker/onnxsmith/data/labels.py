"""Resolves each sample's class index from the sample, a label file, or its directory name."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from onnxsmith.common.errors import InputError, format_names, suggest_name
from onnxsmith.data.discovery import DatasetFiles, get_single_file
from onnxsmith.data.label_matching import match_label_records
from onnxsmith.data.readers.cells import is_number, normalize_text, parse_number
from onnxsmith.data.readers.label_files import is_class_list, read_label_records
from onnxsmith.data.readers.raw_sample import SampleFile, create_labels_error
from onnxsmith.data.readers.text_files import iter_nonblank_lines

logger = logging.getLogger(__name__)

# "1.000" is 1 or 1000, depending on the locale.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# ImageNet's class list starts each line with the directory name: "n01440764 tench".
_SYNSET_LINE_PATTERN = re.compile(r"^(n\d{8})\s.*")
_CLASS_INDEX_LIMIT = 1 << 31
_CLASS_INDEX_HINT = "Provide the index of the ground-truth class."


def resolve_labels(
    sample_names: Sequence[str],
    inline_labels: Sequence[Any],
    dataset_files: DatasetFiles | None,
    *,
    is_required: bool,
) -> list[np.ndarray | None]:
    """Return the class indices of each sample, or None for an unlabeled one.

    Args:
        sample_names: The names that a label file may refer to.
        inline_labels: The unparsed label that each sample contains, or None.
        dataset_files: The source of label files and class lists. None for in-memory samples.
        is_required: Whether the budget needs labels. If not, invalid labels are ignored.
    """
    try:
        labels = _read_labels(sample_names, inline_labels, dataset_files, is_required=is_required)
    except InputError as error:
        if is_required:
            raise
        logger.info("Ignoring invalid labels, which the budget does not need: %s", error.message)
        return [None] * len(sample_names)
    unlabeled_names = [
        name for name, label in zip(sample_names, labels, strict=True) if label is None
    ]
    if is_required and 0 < len(unlabeled_names) < len(sample_names):
        message = f"'max_points_lost' requires a label for {format_names(unlabeled_names, 3)}."
        hint = "Provide the index of the ground-truth class, or remove the sample."
        raise create_labels_error(message, hint)
    return labels


def _read_labels(
    sample_names: Sequence[str],
    inline_labels: Sequence[Any],
    dataset_files: DatasetFiles | None,
    *,
    is_required: bool,
) -> list[np.ndarray | None]:
    class_list = None
    records_by_file = {}
    if dataset_files:
        class_list = get_single_file(dataset_files.class_lists)
        for file in dataset_files.label_files:
            if class_list is None and is_class_list(file):
                class_list = file
            else:
                records_by_file[file] = read_label_records(file)
    parser = _LabelParser(class_list, is_required=is_required)
    if not records_by_file:
        return [
            parser.parse_directory_name(name) if label is None else parser.parse_label(label, name)
            for name, label in zip(sample_names, inline_labels, strict=True)
        ]
    label_file, *extra_files = records_by_file
    if extra_files or any(label is not None for label in inline_labels):
        second_source = f"'{extra_files[0].name}'" if extra_files else "the samples themselves"
        message = f"There are labels both in '{label_file.name}' and in {second_source}."
        raise create_labels_error(message, "Keep one set of labels.")
    records = match_label_records(label_file, records_by_file[label_file], sample_names)
    return [parser.parse_label(record.raw_label, record.location) for record in records]


class _LabelParser:
    """Parses class indices and, if there is a `class_list`, class names."""

    def __init__(self, class_list: SampleFile | None, *, is_required: bool) -> None:
        self._is_required = is_required
        # None marks a name that several classes have.
        self._indices_by_name: dict[str, int | None] = {}
        lines = iter_nonblank_lines(class_list) if class_list else ()
        for index, line in enumerate(lines):
            synset_id = _SYNSET_LINE_PATTERN.sub(r"\1", line.text)
            for name in {normalize_text(line.text), normalize_text(synset_id)}:
                self._indices_by_name[name] = None if name in self._indices_by_name else index

    def parse_label(self, raw_label: Any, location: str) -> np.ndarray | None:
        """Return a 1-D array of class indices. `raw_label` may be a reader's deferred error."""
        if raw_label is None:
            return None
        if isinstance(raw_label, InputError):
            raise raw_label
        if (
            isinstance(raw_label, np.ndarray)
            and raw_label.dtype.kind == "U"
            and raw_label.size == 1
        ):
            raw_label = raw_label.item()
        if isinstance(raw_label, str):
            index = self._parse_class_index(raw_label.strip(), location)
            return None if index is None else np.array([index])
        indices = _convert_to_integers(raw_label)
        if indices is None:
            message = f"The label of '{location}' is not an integer."
            raise create_labels_error(message, _CLASS_INDEX_HINT)
        return indices

    def parse_directory_name(self, sample_name: str) -> np.ndarray | None:
        """Return the class that the sample's directory is named after, if there is a class list."""
        directory_name = PurePosixPath(sample_name).parent.name
        if self._indices_by_name and directory_name:
            return self.parse_label(directory_name, sample_name)
        return None

    def _parse_class_index(self, text: str, location: str) -> int | None:
        name = normalize_text(text)
        index = self._indices_by_name.get(name)
        if index is not None:
            return index
        if is_number(text):
            value = parse_number(text)
            is_ambiguous = _AMBIGUOUS_NUMBER_PATTERN.fullmatch(name.lstrip("'"))
            if value.is_integer() and abs(value) < _CLASS_INDEX_LIMIT and not is_ambiguous:
                return int(value) if value >= 0 else None  # test sets mark unknown labels with -1
            hint = "Provide the index of the ground-truth class, without separators."
        elif not self._is_required:
            return None
        elif not text:
            raise create_labels_error(f"'{location}' has no label.", _CLASS_INDEX_HINT)
        elif name in self._indices_by_name:
            hint = "Two classes have that name: provide the class index instead."
        elif self._indices_by_name:
            hint = suggest_name(text, self._indices_by_name)
        else:
            hint = "Provide the index, or add a classes.txt with one name per line in output order."
        message = f"The label '{text}' of '{location}' is not a class index."
        raise create_labels_error(message, hint)


def _convert_to_integers(raw_label: Any) -> np.ndarray | None:
    """Return `raw_label` as a flat int64 array, or None if that would change a value."""
    try:
        array = np.asarray(raw_label)
    except ValueError:  # a ragged list
        return None
    if array.dtype.kind not in "iubf":
        return None
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64)
        return integers.ravel() if np.array_equal(integers, array) else None
