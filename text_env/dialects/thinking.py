"""Thinking blocks: where they lie in a turn's text, and how many tokens they may take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    start: str = "<think>"
    end: str = "</think>"
    budget: int | None = None
    """The most tokens that the blocks of one turn may hold between them."""
    forced_end: str = "\n</think>\n\n"
    """Written for the model once its budget is spent."""

    def split(self, turn: str, opened: bool = False) -> tuple[str, str]:
        """What a turn thinks, and the rest of it. A block that is never closed runs to the end."""
        parts: tuple[list[str], list[str]] = [], []
        at = 0
        while True:
            marker = self.end if opened else self.start
            found = turn.find(marker, at)
            parts[not opened].append(turn[at:] if found < 0 else turn[at:found])
            if found < 0:
                return "\n".join(parts[0]).strip(), "".join(parts[1])
            at, opened = found + len(marker), not opened

    def split_reply(self, reply: str) -> tuple[str, str]:
        """For a server's reply, whose template may have opened a block unseen."""
        before, closed, _ = reply.partition(self.end)
        return self.split(reply, opened=bool(closed) and self.start not in before)
