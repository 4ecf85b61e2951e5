"""One reader per sample file format. Readers yield `RawSample` objects lazily."""
