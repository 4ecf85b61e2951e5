"""Markdown tables, printed row by row."""

from collections.abc import Sequence


def print_header(title: str, column_names: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(*column_names)
    print("|---" * len(column_names) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
