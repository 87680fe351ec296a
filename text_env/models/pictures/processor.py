"""A model's own processor, which decides how a picture is resized and which tokens stand for it."""

import math
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...errors import Notices, TextEnvError
from ...records.picture import Picture
from ...runs.trained import ancestors, file_of

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
PROCESSORS = WeakKeyDictionary[Any, "PictureProcessor"]()
"""The processor that goes with each tokenizer."""


class ReadsOnlyText(TextEnvError):
    """A model without a vision tower was given a picture."""


class Origin(NamedTuple):
    """A checkpoint that has a vision tower."""

    name: str
    revision: str | None
    config: Any


class PictureProcessor:
    """Nothing is loaded before the first picture, so a task without any needs no library for them."""

    def __init__(self, model: Origin, tokenizer: Any, given: Any = None) -> None:
        """`given` is a processor that the caller has loaded."""
        self._model, self._given, self._template = model, given, tokenizer.chat_template
        self.size: int | None = None
        """The setting `picture_size`."""
        self.obstacle: str | None = None
        """What keeps this run from showing pictures, as the object of a sentence."""
        self._expansions: dict[tuple[int | None, int, int], str] = {}
        self._notices = Notices()

    @cached_property
    def origin(self) -> Origin:
        """transformers loads and saves Qwen3.5 without its tower, so an earlier checkpoint may have that."""
        from transformers import AutoConfig

        if hasattr(self._model.config, "vision_config"):
            return self._model
        for name, revision in list(ancestors(self._model.name, self._model.revision))[1:]:
            with suppress(OSError, ValueError):
                if hasattr(config := AutoConfig.from_pretrained(name, revision=revision), "vision_config"):
                    return Origin(name, revision, config)
        raise ReadsOnlyText(
            f"There is a picture to show, but {self._model.name} reads only text. Use a vision-language "
            "model, such as HuggingFaceTB/SmolVLM-256M-Instruct, or describe the picture in words."
        )

    @property
    def token(self) -> str:
        """The text that the processor replaces with a picture's tokens."""
        return str(self._loaded.image_token)

    @property
    def placeholder(self) -> int:
        """The token whose embedding the model replaces with the tower's output."""
        return int(self.origin.config.image_token_id)

    @cached_property
    def form(self) -> str:
        """The text of a picture outside a chat: `token`, and any tokens that the template puts around it."""
        with suppress(Exception):  # There may be no template, or it may take no parts.
            parts = [{"type": "text", "text": "\0"}, {"type": "image"}, {"type": "text", "text": "\0"}]
            messages = [{"role": "user", "content": parts}]
            text = self._loaded.tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False
            )
            if self.token in (between := text.split("\0")[1]):
                return str(between)
        return self.token

    def expansion(self, picture: Picture) -> str:
        """Return the text that replaces `token`. It depends only on the picture's size."""
        if self.obstacle:
            raise TextEnvError(f"There is a picture to show, but pictures do not work with {self.obstacle}.")
        if (key := (self.size, picture.width, picture.height)) not in self._expansions:
            ids = self.inputs(picture)["input_ids"][0].tolist()
            self._expansions[key] = self._loaded.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if self.size is None and self._tile and max(picture.width, picture.height) > self._tile:
                self._notices.give(
                    "size",
                    f"Pictures are shrunk to {self._tile} pixels. To change that, pass --picture_size.",
                )
        return self._expansions[key]

    def inputs(self, picture: Picture) -> Any:
        """Return the model's inputs for the picture alone."""
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.options}
        try:
            return self._loaded(text=[self.token], images=[picture.image()], **options)
        except ValueError as error:
            raise TextEnvError(
                f"The processor refuses a picture of {picture.width}x{picture.height}: {error}"
            ) from None

    def cover(self, pictures: Iterable[Picture]) -> None:
        """Raise the size to the fewest tiles that hold these pictures. Some processors enlarge every one."""
        for picture in pictures:
            if tile := self._tile:
                needed = tile * math.ceil(max(picture.width, picture.height) / tile)
                self.size = max(self.size or 0, min(needed, self._own_size["longest_edge"]))

    @property
    def options(self) -> dict[str, Any]:
        """The image processor's settings that differ from the published ones."""
        if (size := self.size or self._tile) is None:
            return {}
        if (own := self._own_size).keys() == {"longest_edge"}:
            return {"size": {"longest_edge": size}}
        if hasattr(self._loaded.image_processor, "merge_size"):  # Qwen's two numbers count pixels.
            return {"size": {"shortest_edge": min(own["shortest_edge"], size**2), "longest_edge": size**2}}
        raise TextEnvError(f"{self._model.name} gives every picture the same size. Remove --picture_size.")

    def save(self, folder: Path) -> None:
        """Put the processor's files beside a model's weights."""
        if self._given is not None:
            self._given.save_pretrained(folder)
        elif hasattr(self._model.config, "vision_config"):
            for name, file in self._files.items():
                shutil.copyfile(file, folder / name)

    @cached_property
    def _files(self) -> dict[str, Path]:
        files = {name: file_of(self._model.name, name, self._model.revision) for name in PROCESSOR_FILES}
        return {name: file for name, file in files.items() if file}

    @property
    def _tile(self) -> int | None:
        tile = getattr(self._loaded.image_processor, "max_image_size", None)
        return tile and dict(tile)["longest_edge"]

    @property
    def _own_size(self) -> dict[str, int]:
        return {name: value for name, value in dict(self._loaded.image_processor.size).items() if value}

    @cached_property
    def _loaded(self) -> Any:
        from transformers import PROCESSOR_MAPPING

        name, revision, config = self.origin
        try:
            processor = self._given or _for_pictures(PROCESSOR_MAPPING[type(config)]).from_pretrained(
                name, revision=revision or "main"
            )
            _ = processor.image_token, config.image_token_id
        except Exception as error:  # The hub and the processors share no narrower error class.
            cause = str(error).strip().partition("\n")[0]
            raise TextEnvError(f"Cannot load a processor for pictures from '{name}': {cause}") from error
        return processor


def processor_of(tokenizer: Any) -> PictureProcessor:
    if tokenizer not in PROCESSORS:
        raise TextEnvError(
            "There is a picture to show, but only the model of a `Task` can be shown pictures."
        )
    return PROCESSORS[tokenizer]


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer with its processor."""
    if tokenizer in PROCESSORS:
        PROCESSORS[tokenizer].save(folder)
    tokenizer.save_pretrained(folder)


def _for_pictures(kind: Any) -> Any:
    """Return a processor's class without its part for videos, which would need torchvision."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
