"""The pictures that a report embeds. Each is embedded once, however many episodes show it."""

from collections.abc import Iterable
from contextlib import suppress

from text_env import Run
from text_env.records.picture import FOLDER, LABEL, data_url


class Pictures:
    def __init__(self, run: Run) -> None:
        self._folder = run.path / FOLDER
        self.kept: dict[str, str] = {}
        """The `data:` address of each label."""

    def new_in(self, texts: Iterable[str]) -> dict[str, str]:
        """Return the pictures of these texts that are not kept yet. A run may not have stored all of them."""
        found = {}
        for match in (match for text in texts for match in LABEL.finditer(text)):
            if match[0] not in self.kept and not (file := self._folder / match[1]).is_symlink():
                with suppress(OSError):
                    found[match[0]] = data_url(file.read_bytes(), file.suffix[1:])
        return found
