"""NDArray's data: its memory, creation, indexing and exchange. No operator is named here."""
