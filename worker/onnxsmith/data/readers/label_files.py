"""Reader for label files: CSV, TSV, text, JSON and .npy."""

import re
from typing import Any, NamedTuple

from onnxsmith.common.errors import format_names
from onnxsmith.data.readers import arrays, records
from onnxsmith.data.readers.cells import is_number, normalize_column_name, normalize_text
from onnxsmith.data.readers.columns import LABEL_COLUMNS, find_label_column
from onnxsmith.data.readers.raw_sample import SampleFile, create_labels_error
from onnxsmith.data.readers.tables import PANDAS_SERIES_HEADER, Row, read_table
from onnxsmith.data.readers.text_files import iter_nonblank_lines

# Normalized names of a column that holds the sample's file name.
FILE_COLUMNS = frozenset("file filename filepath image imagepath imageid path sample".split())
FILE_SUFFIX_PATTERN = re.compile(r"\.[a-z]\w{1,10}$")
TABLE_FORMAT_HINT = "Write one row per sample under a header with the columns 'file' and 'label'."

# A line that ends in a number, or that has a file name followed by another field.
_LABELED_LINE_PATTERN = re.compile(r"(^|[\s,;])[\d.e+]*\d$|\w\.\w+[\s,;]")
# Lines per distinct name. A class list may repeat a few names, as ImageNet's does.
_MAX_CLASS_LIST_DUPLICATION = 1.1


class LabelRecord(NamedTuple):
    location: str
    raw_label: Any
    # The remaining cells by column name. One of them may identify the sample.
    key_fields: dict[str, str]


def read_label_records(file: SampleFile) -> list[LabelRecord]:
    if file.suffix.startswith(".xls"):
        message = f"'{file.name}' is an Excel workbook, which is not supported for labels."
        raise create_labels_error(message, "Save the sheet as CSV.")
    if file.suffix == ".npy":
        array = arrays.load_npy(file)
        rows = array if array.ndim else [array]
        return [LabelRecord(f"{file.name}[{index}]", row, {}) for index, row in enumerate(rows)]
    if file.suffix in records.SUFFIXES:
        return _read_json_labels(file)
    return _read_table_labels(file)


def is_class_list(file: SampleFile) -> bool:
    """Return whether `file` lists class names, as the labels.txt shipped with many models does."""
    if file.suffix != ".txt":
        return False
    lines = [normalize_text(line.text) for line in iter_nonblank_lines(file)]
    labeled_count = sum(1 for line in lines if _LABELED_LINE_PATTERN.search(line))
    is_mostly_distinct = len(lines) < _MAX_CLASS_LIST_DUPLICATION * len(set(lines))
    return is_mostly_distinct and labeled_count < len(lines) / 2


def has_file_suffix(cell: str) -> bool:
    return bool(FILE_SUFFIX_PATTERN.search(normalize_text(cell)))


def _read_table_labels(file: SampleFile) -> list[LabelRecord]:
    table = read_table(file, FILE_COLUMNS.union(LABEL_COLUMNS))
    if not table.column_names:
        return _read_headerless_labels(file, [row for row in table.rows if not _is_comment(row)])
    label_column = _select_label_column(file, table.column_names)
    rows = [row for row in table.rows if not _is_comment(row)]
    return _create_records(file, rows, table.column_names, label_column)


def _select_label_column(file: SampleFile, column_names: list[str]) -> int:
    if column_names == PANDAS_SERIES_HEADER:
        return 1
    label_column = find_label_column(column_names)
    if label_column is not None:
        return label_column
    if len(column_names) == 2 and not FILE_COLUMNS.issuperset(column_names):
        return 1 if column_names[0] in FILE_COLUMNS else 0
    message = f"'{file.name}' has no label column among {format_names(column_names)}."
    raise create_labels_error(message, TABLE_FORMAT_HINT)


def _read_headerless_labels(file: SampleFile, rows: list[Row]) -> list[LabelRecord]:
    """Take the labels from the last numeric column, or else from the last column."""
    rows = [_split_name_and_label(row) for row in rows]
    column_count = max((len(row.cells) for row in rows), default=1)
    numeric_columns = [
        column_index
        for column_index in range(column_count)
        if all(is_number(row.get_cell(column_index)) for row in rows[1:])
    ]
    if column_count > 2 and len(numeric_columns) != 1 and file.suffix != ".txt":
        message = f"'{file.name}' has {column_count} columns and no header."
        raise create_labels_error(message, TABLE_FORMAT_HINT)
    if numeric_columns and len(rows) > 1:
        starts_with_data = any(is_number(cell) or has_file_suffix(cell) for cell in rows[0].cells)
        if not starts_with_data:
            del rows[0]  # a header with unrecognized column names
    label_column = numeric_columns[-1] if numeric_columns else column_count - 1
    column_names = [str(column_index) for column_index in range(column_count)]
    return _create_records(file, rows, column_names, label_column)


def _create_records(
    file: SampleFile, rows: list[Row], column_names: list[str], label_column: int
) -> list[LabelRecord]:
    key_columns = {
        column_index: name or str(column_index)
        for column_index, name in enumerate(column_names)
        if column_index != label_column
    }
    return [
        LabelRecord(
            f"{file.name}:{row.line_number}",
            row.get_cell(label_column),
            {name: row.get_cell(column_index) for column_index, name in key_columns.items()},
        )
        for row in rows
    ]


def _is_comment(row: Row) -> bool:
    """Return True for '# text', and False for '#1.jpg' and '#N/A'."""
    if not re.match(r"#+(\s|$)", row.cells[0]):
        return False
    return not has_file_suffix(_split_name_and_label(row).cells[0])


def _split_name_and_label(row: Row) -> Row:
    """Split a single cell such as ImageNet's 'name.jpeg 65' at its last whitespace."""
    words = row.cells[0].rsplit(maxsplit=1)
    if len(row.cells) != 1 or len(words) != 2:
        return row
    name, label = words
    return row._replace(cells=words) if is_number(label) or has_file_suffix(name) else row


def _read_json_labels(file: SampleFile) -> list[LabelRecord]:
    documents = list(records.iter_json_documents(file))
    if len(documents) == 1:
        root = documents[0].value
        if isinstance(root, dict) and isinstance(root.get("labels"), list | dict):
            root = root["labels"]
        if isinstance(root, dict) and "label" not in root:
            return [
                LabelRecord(f"{file.name}: {sample_name}", label, {"name": sample_name})
                for sample_name, label in root.items()
            ]
        if isinstance(root, list):
            return [
                _parse_json_record(f"{file.name}[{index}]", item) for index, item in enumerate(root)
            ]
    return [_parse_json_record(document.location, document.value) for document in documents]


def _parse_json_record(location: str, item: Any) -> LabelRecord:
    if not isinstance(item, dict):
        return LabelRecord(location, item, {})
    fields = {normalize_column_name(key): value for key, value in item.items()}
    field_names = list(fields)
    label_index = find_label_column(field_names)
    if label_index is None:
        message = f"'{location}' has no label field among {format_names(item)}."
        raise create_labels_error(message, "Add the fields 'file' and 'label' to each object.")
    label = fields.pop(field_names[label_index])
    return LabelRecord(location, label, {key: str(value).strip() for key, value in fields.items()})
