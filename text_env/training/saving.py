"""A trained model as a folder that plain transformers or peft loads."""

import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ..models.policy import Policy
from ..runs.folder import SETTINGS_FILE

VALUE_HEAD_FILE = "value_head.safetensors"


def save_model(folder: Path, policy: Policy, tokenizer: Any, config: Path) -> None:
    """Write the weights, value head, tokenizer and settings. The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    policy.model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    save_file(policy.value_head.state_dict(), partial / VALUE_HEAD_FILE)
    shutil.copyfile(config, partial / SETTINGS_FILE)
    (partial / "README.md").unlink(missing_ok=True)  # peft's model card, all placeholders
    partial.rename(folder)
