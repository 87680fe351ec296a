"""Encodes a text that has pictures, as the model's processor would, but with each picture's own token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from ..errors import TextEnvError
from ..models.pictures.processor import PictureProcessor
from ..records.picture import Picture, parts_of, picture_and_index

_intact = WeakSet[Picture]()


@dataclass(frozen=True)
class PictureTokens:
    processor: PictureProcessor
    encode_text: Callable[[str], list[int]]
    is_from_template: bool

    def of(self, picture: Picture) -> range:
        """Return the ids that replace a picture's placeholders."""
        count = self.encode_text(self.processor.expansion(picture)).count(self.processor.placeholder)
        if picture not in _intact:  # A damaged one must fail here, and not in a batch that others share.
            picture.image()
            _intact.add(picture)
        return range(picture.first_token, picture.first_token + count)

    def encode(self, pieces: Sequence[str], picture_ids: Sequence[int]) -> list[int]:
        """A picture is expanded as text, because a line break at its edge may merge with one beside it."""
        texts = ("".join(map(self._expanded, parts_of(piece))) for piece in pieces)
        ids, placeholder = (
            [token for text in texts for token in self.encode_text(text)],
            self.processor.placeholder,
        )
        if ids.count(placeholder) != len(picture_ids):
            raise TextEnvError(
                f"The task's prompt holds {self.processor.token}, which stands for a picture. Remove it."
            )
        own = iter(picture_ids)
        return [next(own) if token == placeholder else token for token in ids]

    def _expanded(self, part: str | Picture) -> str:
        if isinstance(part, str):
            return part
        expansion = self.processor.expansion(part)
        return (
            expansion
            if self.is_from_template
            else self.processor.form.replace(self.processor.token, expansion)
        )


def label_at(token: int) -> str:
    """Return the text of a picture's token. The first has the label, and the others have none."""
    picture, index = picture_and_index(token)
    return "" if index else picture.label
