from itertools import pairwise

from hypothesis import given, strategies as st

from text_env.dialects.codec import Codec
from text_env.legacy.generate_engine import just_stopped

STOPS = ("<call>", "<submit>", "終わり")


def first_stop(tokens, decode):
    """How many tokens a sampler would keep."""
    return next((n for n in range(1, len(tokens) + 1) if just_stopped(tokens[:n], STOPS, decode)), None)


def from_bytes(tokens):
    return b"".join(tokens).decode(errors="replace")


@given(st.lists(st.sampled_from([*STOPS, "<", "<call", "mit>", "終"]) | st.text(max_size=3)), st.data())
def test_however_text_is_split_the_turn_ends_at_the_token_that_completes_a_marker(pieces, data):
    text = "".join(pieces).encode()
    cuts = sorted({0, len(text), *data.draw(st.sets(st.integers(0, len(text))))})
    tokens = [text[start:stop] for start, stop in pairwise(cuts)]
    ends = [text.index(stop.encode()) + len(stop.encode()) for stop in STOPS if stop.encode() in text]
    expected = next(n for n, cut in enumerate(cuts) if cut >= min(ends)) if ends else None
    assert first_stop(tokens, from_bytes) == expected


def test_a_marker_spelt_byte_by_byte_is_found():
    assert first_stop([bytes([byte]) for byte in "ab終わりcd".encode()], from_bytes) == 11


def test_a_token_that_runs_past_a_marker_is_kept_whole(gpt2_tokenizer):
    ids = gpt2_tokenizer.encode("1+1<call></b> more")
    kept = first_stop(ids, Codec(gpt2_tokenizer).decode)
    assert gpt2_tokenizer.decode(ids[:kept]) == "1+1<call></"


def test_the_work_grows_linearly_with_the_turn():
    def tokens_decoded(length):
        seen = []
        first_stop([b"<"] * length, lambda tail: seen.append(len(tail)) or from_bytes(tail))
        return sum(seen)

    assert tokens_decoded(3000) - tokens_decoded(2000) == tokens_decoded(2000) - tokens_decoded(1000)
