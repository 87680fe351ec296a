"""Running a transformers model, on the fast path or the padded one."""
