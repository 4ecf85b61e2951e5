"""Normalizes and parses the cells of a table."""

import math
import re
import unicodedata

# Spreadsheets prefix an apostrophe to a number that is stored as text.
_NUMBER_PATTERN = re.compile(r"'?[+-]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def normalize_text(text: str) -> str:
    """Apply NFKC and case folding, since systems and keyboards encode one name differently."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def normalize_column_name(cell: str) -> str:
    """Convert `cell` to lowercase, and remove its punctuation and whitespace."""
    return re.sub(r"[\W_]+", "", cell).lower()


def is_number(text: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(normalize_text(text)))


def parse_number(text: str) -> float:
    """Parse `text`, for which `is_number` holds. Return NaN if it has several separators."""
    digits = normalize_text(text).lstrip("'").replace(",", ".")
    return float(digits) if digits.count(".") < 2 else math.nan
