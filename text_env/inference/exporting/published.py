"""Finds the model as it was published, before any run, and copies its files.

transformers rewrites a configuration and a tokenizer when it saves them, in ways that converters misread.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer

from ...models.loading.source import ModelSource
from ...models.pictures.processor import PROCESSOR_FILES
from ...runs.trained import ancestors, file_of

_TOKENIZER_FILES = "tokeniz*", "*.model", "*.tiktoken", "tekken.json", "vocab*", "merges*", "*_tokens*.json"
_OTHER_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "LICEN?E*",
    "NOTICE*",
    "*.py",
)
_WEIGHT_FILES = "model*.safetensors", "model.safetensors.index.json"
# Loading or training may set these. None of them changes what the published weights compute.
_INCIDENTAL = {
    "dtype",
    "architectures",
    "transformers_version",
    "use_cache",
    "tie_word_embeddings",
    "_name_or_path",
}


def published_folder(source: ModelSource) -> Path:
    """Return the earliest ancestor of the model that can still be found, and has its configuration."""
    for name, revision in reversed(list(ancestors(source.base, source.revision))):
        with suppress(OSError, ValueError):
            patterns = [*_TOKENIZER_FILES, *_OTHER_FILES, *_WEIGHT_FILES]
            folder = (
                name
                if Path(name).is_dir()
                else snapshot_download(name, revision=revision, allow_patterns=patterns)
            )
            config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trusted)
            if _essentials(config) == _essentials(source.config):
                return Path(folder)
    own = file_of(source.base, "config.json", source.revision)
    assert own is not None, "The model has been loaded from there."
    return own.parent


def _essentials(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.get_text_config().to_dict().items() if key not in _INCIDENTAL}


def copy_files(published: Path, source: ModelSource, out: Path) -> None:
    """Copy all but the weights. If the run had a tokenizer of its own, that one is saved instead."""
    patterns = [
        pattern for pattern in _OTHER_FILES if pattern != "*.py" or hasattr(source.config, "auto_map")
    ]
    if _has_same_tokenizer(published, source):
        patterns += _TOKENIZER_FILES
    else:
        source.tokenizer.save_pretrained(out)
    for file in {file for pattern in patterns for file in published.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, out / file.name)


def write_picture_options(out: Path, options: Mapping[str, Any]) -> None:
    """Either of two files may describe the image processor. Qwen2-VL's has older names for its size."""
    for file in filter(Path.is_file, map(out.joinpath, PROCESSOR_FILES if options else ())):
        with editing(file) as fields:
            if "image_processor_type" in (described := fields.get("image_processor", fields)):
                described.update(options)
                for old, new in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
                    described.update({old: options["size"][new]} if old in described else {})


def _has_same_tokenizer(published: Path, source: ModelSource) -> bool:
    def facts(tokenizer: Any) -> tuple[Any, ...]:
        return (
            tokenizer.get_vocab(),
            tokenizer.eos_token,
            tokenizer.bos_token,
            tokenizer.encode("A test, 12."),
        )

    with suppress(OSError, ValueError):
        theirs = AutoTokenizer.from_pretrained(published, trust_remote_code=source.trusted)
        return facts(theirs) == facts(source.tokenizer)
    return False


@contextmanager
def editing(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the object in a JSON file, or a new one. The file is written only if the object has changed."""
    text = file.read_bytes() if file.is_file() else b"{}"
    yield (fields := json.loads(text))
    if fields != json.loads(text):
        file.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", "utf-8")
