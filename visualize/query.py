"""The query language of `--filter` and of the terminal browser. `page/query.js` is its twin in the report."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator

from text_env import Entry, TextEnvError

from .listing import Reader

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_TERM = re.compile(r"(?<!\S)(?:reward\s*(<=|>=|<|>|=)\s*(\S*)|(end|error|tool):(\S*))")
NOT_SEARCHED = "The folded lines of the prompts are not searched."


class Filter:
    """Selects episodes by a query.

    A query contains terms such as `reward<0.5`, `end:answer`, `error:any` and `tool:search`, which must all
    match. The rest of the query is `text`, which is searched for in transcripts and notes.
    """

    def __init__(self, query: str) -> None:
        self._predicates = [_predicate(*term) for term in _TERM.findall(query)]
        self.text = _TERM.sub("", query).strip()

    def entries(self, reader: Reader, names: Iterable[str], folded: bool = True) -> Iterator[Entry]:
        """Yield the matches. Text that is only in the folded lines of a prompt is no match."""
        for name in names:
            for entry in reader.run.entries(name, self.text):
                if all(matches(entry) for matches in self._predicates) and (
                    not folded or reader.shows(entry, self.text)
                ):
                    yield entry


def _predicate(sign: str, number: str, field: str, value: str) -> Callable[[Entry], bool]:
    """Build the test for one filter term. The arguments are the four groups that `_TERM` matches."""
    if field == "end":
        return lambda entry: entry.end.startswith(value)
    if field == "tool":
        return lambda entry: any(name == value for (name, _), _ in entry.calls)
    if field == "error":
        return lambda entry: any(value == "any" or kind.startswith(value) for kind in entry.errors)
    try:
        bound = float(number)
    except ValueError:
        raise TextEnvError(
            f"In the filter, reward{sign} must be followed by a number, such as 0.5."
        ) from None
    return lambda entry: entry.score is not None and _COMPARE[sign](entry.score, bound)
