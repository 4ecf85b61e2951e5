"""Matches the records of a label file to samples: by file name, by row index, or by order."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnxsmith.common.errors import format_names
from onnxsmith.data.readers.cells import normalize_text
from onnxsmith.data.readers.label_files import (
    FILE_COLUMNS,
    FILE_SUFFIX_PATTERN,
    TABLE_FORMAT_HINT,
    LabelRecord,
    has_file_suffix,
)
from onnxsmith.data.readers.raw_sample import SampleFile, create_labels_error

type _PathParts = tuple[str, ...]

# Prefixed to a record's complete path, which takes precedence over the tail of a longer path.
_ROOT = "/"


def match_label_records(
    file: SampleFile, records: Sequence[LabelRecord], sample_names: Sequence[str]
) -> list[LabelRecord]:
    """Return the record of each sample. Records that name other files are ignored."""
    columns = sorted({column for record in records for column in record.key_fields})
    columns.sort(key=lambda column: column not in FILE_COLUMNS)
    matches_by_column = {
        column: _match_by_path(records, column, sample_names) for column in columns
    }
    for matches in matches_by_column.values():
        if all(matches):
            return _resolve_matches(file, matches, sample_names)
    for column, matches in matches_by_column.items():
        cells = [record.key_fields.get(column, "") for record in records]
        if _is_index_column(cells, len(sample_names)):
            return sorted(records, key=lambda record: int(record.key_fields[column]))
        if any(matches) or column in FILE_COLUMNS or any(has_file_suffix(cell) for cell in cells):
            unlabeled_names = [
                name for name, match in zip(sample_names, matches, strict=True) if not match
            ]
            message = f"'{file.name}' has no label for {format_names(unlabeled_names, 3)}."
            hint = f"It lists {format_names(cells, 3)}: add or correct the file names."
            raise create_labels_error(message, hint)
    _check_record_count(file, records, len(sample_names))
    return list(records)


def _is_index_column(cells: Sequence[str], sample_count: int) -> bool:
    """Return whether `cells` is a permutation of `sample_count` consecutive integers."""
    if not all(cell.isdecimal() for cell in cells):
        return False
    indices = sorted(int(cell) for cell in cells)
    return indices == list(range(indices[0], indices[0] + sample_count))


def _check_record_count(
    file: SampleFile, records: Sequence[LabelRecord], sample_count: int
) -> None:
    if len(records) == sample_count:
        return
    message = f"'{file.name}' has {len(records)} labels for {sample_count} samples."
    hint = f"Provide one label per sample, in sample order. Alternatively: {TABLE_FORMAT_HINT}"
    if file.suffix == ".csv" and len(records) == sample_count + 1 and records[0].raw_label == "0":
        hint = "If the first '0' is the header that pandas writes, rename it to 'label'."
    raise create_labels_error(message, hint)


def _resolve_matches(
    file: SampleFile, matches: list[list[LabelRecord]], sample_names: Sequence[str]
) -> list[LabelRecord]:
    """Return the first match of each sample, and reject conflicting or ambiguous records."""
    sample_names_by_record_id: dict[int, str] = {}
    for name, (record, *duplicates) in zip(sample_names, matches, strict=True):
        for duplicate in duplicates:
            if duplicate.raw_label != record.raw_label:
                message = (
                    f"'{name}' has conflicting labels at '{record.location}' "
                    f"and '{duplicate.location}'."
                )
                hint = "Remove one of them, or include the directory in each path."
                raise create_labels_error(message, hint)
        first_name = sample_names_by_record_id.setdefault(id(record), name)
        if first_name != name:
            message = f"The label at '{record.location}' matches both '{first_name}' and '{name}'."
            raise create_labels_error(message, f"Write each file's full path in '{file.name}'.")
    return [match[0] for match in matches]


def _match_by_path(
    records: Sequence[LabelRecord], column: str, sample_names: Sequence[str]
) -> list[list[LabelRecord]]:
    """Return, per sample, the records whose `column` matches the longest tail of its path."""
    records_by_tail: dict[_PathParts, list[LabelRecord]] = defaultdict(list)
    for record in records:
        parts = _split_path(record.key_fields.get(column, ""))
        records_by_tail[(_ROOT, *parts)].append(record)
        for start in range(len(parts)):
            records_by_tail[parts[start:]].append(record)
    matches = []
    for name in sample_names:
        tails = (tail for tail in _iter_path_tails(name) if tail in records_by_tail)
        best_tail = next(tails, None)
        matches.append([] if best_tail is None else records_by_tail[best_tail])
    return matches


def _iter_path_tails(sample_name: str) -> Iterator[_PathParts]:
    """Yield the paths by which a label file may refer to a sample, most specific first."""
    parts = _split_path(sample_name)
    *directories, file_name = parts
    stem = FILE_SUFFIX_PATTERN.sub("", file_name)
    # Spreadsheets drop the leading zeros of a numeric name.
    unpadded_stem = stem.lstrip("0") or "0"
    for start in range(len(parts)):
        for name in (file_name, stem, unpadded_stem):
            yield (_ROOT, *directories[start:], name)
            yield (*directories[start:], name)


def _split_path(path: str) -> _PathParts:
    parts = re.split(r"[/\\]", normalize_text(path))
    return tuple(part for part in parts if part not in ("", "."))
