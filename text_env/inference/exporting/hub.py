"""Uploads an export to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from ...config.secrets import without_secrets
from ...errors import TextEnvError


def create_repository(name: str, is_private: bool) -> str:
    """Return the repository's whole name. Call this first, so that a missing token costs no export."""
    api = HfApi()
    with _explained(f"Cannot create {name} on the hub. If you have not logged in, run: hf auth login."):
        name = api.create_repo(name, private=is_private, exist_ok=True).repo_id
        is_public = not api.model_info(name).private
    if is_private and is_public:
        raise TextEnvError(
            f"{name} exists and is public. To publish the model, pass --hub_private_repo false."
        )
    return name


def upload(folder: Path, name: str) -> None:
    """Weights of an earlier upload are deleted, because a loader could prefer them to the new ones."""
    with _explained(f"The model is in {folder}, but cannot be uploaded to {name}."):
        HfApi().upload_folder(
            repo_id=name,
            folder_path=folder,
            commit_message="Upload a model trained with text-env",
            delete_patterns=["model*.safetensors*", "adapter_*"],
        )


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and those of its HTTP client share no narrower class.
        raise TextEnvError(f"{what} ({without_secrets(' '.join(str(error).split())):.300})") from error
