"""Prefill and decoding with a KV cache, on the fast and on the padded path."""
