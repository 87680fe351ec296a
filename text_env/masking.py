"""Recognising passwords and keys, and masking them in a text."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "[hidden]"

_SERVICE_WORDS = r"api_?key|access_?key|(?:auth|access|api|hf|bearer)_?token"
_WORDS = r"password|passwd|passphrase|api_?key|(?:access|secret|private)_?key|client_secret|credential"
# A game may have such an option for what the model must find.
_PUZZLE_NAME = re.compile(r"pass(?:word|code|phrase)s?|secret(?:_(?!.*(?:key|token))\w+)?")
_SECRET_NAME = re.compile(
    rf"(?:{_WORDS}|{_SERVICE_WORDS}|(?:^|_)(?:pwd|authorization|(?:db|smtp)_pass))s?_?\d*$"
)
# These words have other meanings too, as in `eos_token`, `first_pass` and a guessing game's `secret`.
_USUALLY_SECRET_NAME = re.compile(
    r"(?:(?:^|_)(?:pass|passcode|pw|auth|cookie|jwt|pat|creds|secrets|webhook)|token|secret)_?\d*$"
    r"|(?:^|_)(?:admin|app|auth|client|encryption|licen[cs]e|master|service|signing|ssh|subscription)_key$"
)
_SOMETIMES_SECRET_NAME = re.compile(rf"(?:^|_)keys?_?\d*$|(?:{_WORDS}|token|secret)_")
_ORDINARY_NAME = re.compile(
    r"(?:^|_)(?:[be]os|eot|pad|unk|sep|cls|mask|stop|start|end|special|first|second|last|next|per|answer"
    r"|question|prompt|think|done|yes|no|image|sort|id|primary|group|cache|single|forward)_(?:token|pass|key)s?$"
    r"|_(?:file|path|dir|folder|env|var|variable|name|id|ids|url|type|mode|policy|length|limit|count)$"
)
_ORDINARY_VALUE = re.compile(r"[a-z]{1,5}|True|False|None|-?\d{1,4}(?:\.\d+)?|\W+|<.*>|\[.*\]", re.DOTALL)
_IDENTIFIER_OR_FILE = re.compile(r"[a-z]+\d{0,2}(?:[_.](?:[a-z]+\d{0,2}|\d{1,4}))*|.*\.[a-z]{2,7}")
_KEY_LIKE = re.compile(r"[\w+/=.~-]{12,}")
_SECRETS_IN_TEXT = re.compile(
    r"(?P<before>://[^/\s:@]*:)(?!\d+/)\S+(?=@)"  # The password in an address.
    r"|(?<=://)[\w.~-]{16,}(?=@)"  # A token in place of the user's name.
    rf"|(?P<name>(?:[?&;](?:\w+[_-])?(?:key|token|secret|sig|signature|appid)|{_WORDS}|\bpwd)=[\"']?"
    rf"|(?:{_WORDS}|api-key|token|secret)[\"']: ?[\"'])[^\s&;\"']+"  # In a query, a DSN or JSON.
    r"|(?<=\bBearer )[^\s\"']{8,}|(?<=Authorization: Basic )\S+|(?<=Authorization': 'Basic )[^\s']+"
    r"|(?<![\w/.-])(?-i:sk-[\w-]{8,}|(?:hf|ghp|gho|gsk|sk_live|sk_test)_[A-Za-z0-9]{20,}|github_pat_\w+"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abp]-[\w-]{10,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)",
    re.IGNORECASE,
)
# A shorter secret would match ordinary text by chance.
_SHORTEST_SECRET, _SHORTEST_WORD, _LONGEST_WORD = 6, 8, 15
_options: set[tuple[str, str]] = set()


def is_secret(name: str, text: str) -> bool:
    """Whether `text` is a password or a key, judging by it and by the name of its option or variable."""
    name = _snake_case(name)
    if name.endswith("key_variable"):  # People pass the key itself by mistake.
        return text not in os.environ and not re.fullmatch(r"[A-Z]+\d*(?:_[A-Z0-9]+)*", text)
    if names_a_secret(name):
        return True
    if _ORDINARY_NAME.search(name) or _ORDINARY_VALUE.fullmatch(text):
        return False
    looks_like_key = _KEY_LIKE.fullmatch(text) and not _IDENTIFIER_OR_FILE.fullmatch(text)
    return bool(_USUALLY_SECRET_NAME.search(name) or (_SOMETIMES_SECRET_NAME.search(name) and looks_like_key))


def names_a_secret(name: str) -> bool:
    """Whether a name, such as `db_password`, leaves no doubt that its value is secret."""
    return bool(_SECRET_NAME.search(_snake_case(name)))


def remember(options: Iterable[tuple[str, str]]) -> None:
    """From now on, mask the secrets among these names and values as those of the environment are."""
    _options.update(options)


def masked(text: str) -> str:
    """Return a message with `HIDDEN` in place of each known secret, and of anything that looks like one."""
    return masked_by_form(_known()[0].sub(HIDDEN, text))


def masked_by_form(text: str) -> str:
    """Mask only what has the form of a secret, such as the password in an address."""
    return _SECRETS_IN_TEXT.sub(lambda match: (match["before"] or match["name"] or "") + HIDDEN, text)


def without_keys(text: str) -> str:
    """Mask only the user's own keys. This suits a task's results, which may show made-up passwords."""
    return key_masker()(text)


def key_masker() -> Callable[[str], str]:
    """Return `without_keys` for many texts. It reads the environment only once."""
    return partial(_known()[1].sub, HIDDEN)


def _known() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for all known secrets, and one for those that no task has a reason to show."""
    # Every tool result comes here, and decoding the environment takes longer than a simulation's step.
    encoded = getattr(os.environ, "_data", os.environ).copy()
    return _patterns(tuple(encoded.items()), frozenset(_options))


@lru_cache(1)
def _patterns(
    encoded: tuple[tuple[str | bytes, str | bytes], ...], options: frozenset[tuple[str, str]]
) -> tuple[re.Pattern[str], re.Pattern[str]]:
    environment = [(os.fsdecode(name), os.fsdecode(text)) for name, text in encoded]
    services = [option for option in options if not _PUZZLE_NAME.fullmatch(_snake_case(option[0]))]
    keys = {key for key in _secrets_in([*environment, *services]) if not _is_word(key)}
    known = _any_of(_secrets_in([*environment, *options]))
    in_address = rf"(?<=:)(?:{known.pattern})(?=@)"
    return known, re.compile(f"{_any_of(keys).pattern}|{in_address}")


def _secrets_in(named: Iterable[tuple[str, str]]) -> Iterator[str]:
    for name, text in named:
        # `PWD` and `GOOGLE_APPLICATION_CREDENTIALS` hold paths.
        is_path = os.path.isabs(text) and os.path.exists(text)  # noqa: PTH110, PTH117  (These never raise.)
        found = [text.strip()] if is_secret(name, text) and not is_path else []
        for match in _SECRETS_IN_TEXT.finditer(text):
            part = match[0].removeprefix(match["before"] or match["name"] or "")
            found += part, unquote(part)
        for secret in found:
            shortest = _SHORTEST_WORD if _is_word(secret) else _SHORTEST_SECRET
            if len(secret) >= shortest and secret.lower() not in ("password", HIDDEN):
                yield secret


def _any_of(secrets: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the secrets, also as an address, JSON or `repr` would write them."""
    forms = {
        form
        for secret in secrets
        for raw in [secret.encode(errors="replace")]
        for form in (secret, quote(raw), quote_plus(raw), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    }
    patterns = [
        rf"\b{re.escape(form)}\b" if _is_word(form) else re.escape(form)
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)")


def _is_word(text: str) -> bool:
    """A password such as `postgres` or `123456` also occurs in ordinary text."""
    return len(text) <= _LONGEST_WORD and bool(re.fullmatch(r"[A-Za-z][a-z]*|\d+", text))


def _snake_case(name: str) -> str:
    return re.sub(r"[-/]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
