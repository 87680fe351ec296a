"""BM25 search, and questions that cannot be answered without it."""
