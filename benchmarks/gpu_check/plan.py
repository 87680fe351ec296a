"""The checks and their sizes, as plain data."""

from dataclasses import dataclass, field, replace
from typing import Any

STEPS = 2
"""The first step warms the device up, and the second is timed."""
TURNS = 3
LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Size:
    """The shape of a Llama model, and the work of one step. The lengths are in tokens."""

    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int = 32
    vocabulary: int = 128_256
    is_tied: bool = False
    episodes: int = 32
    prompt_length: int = 512
    turn_length: int = 32
    pack_tokens: int = 3072
    """The baseline's backward passes have this limit too. At 8B, its activations then take about 32 GB."""


SMALL = Size("1B", layers=16, width=2048, mlp_width=8192, is_tied=True)
LARGE = Size("8B", layers=32, width=4096, mlp_width=14_336)
TINY = Size(
    "tiny",
    layers=1,
    width=64,
    mlp_width=128,
    heads=8,
    vocabulary=256,
    episodes=8,
    prompt_length=16,
    turn_length=2,
    pack_tokens=64,
)


@dataclass(frozen=True)
class Check:
    size: Size
    algorithm: str
    dtype: str = "bfloat16"
    in_4bit: bool = False
    fast_path: bool = True
    resumes: bool = False
    """Whether the run is compared with a resumed copy of itself, instead of with the baseline."""
    settings: dict[str, Any] = field(default_factory=dict)

    def at_tiny_size(self) -> "Check":
        """Return the same check on a tiny model, which keeps the large one's tied or untied embeddings."""
        return replace(self, size=replace(TINY, name=f"tiny-{self.size.name}", is_tied=self.size.is_tied))


CHECKS = {
    "1b-grpo": Check(SMALL, "grpo"),
    "1b-ppo": Check(SMALL, "ppo"),
    # float32 has little rounding error, so it shows small faults that bfloat16 would hide.
    "1b-ppo-float32": Check(SMALL, "ppo", dtype="float32"),
    "1b-grpo-long": Check(replace(SMALL, episodes=64, turn_length=256), "grpo"),
    "1b-grpo-padded": Check(SMALL, "grpo", fast_path=False),
    "1b-resume": Check(
        SMALL, "ppo", resumes=True, settings={"kl_coef": 0.05, "gradient_checkpointing": True}
    ),
    "8b-grpo": Check(LARGE, "grpo"),
    "8b-ppo": Check(LARGE, "ppo"),
    "8b-grpo-4bit": Check(LARGE, "grpo", in_4bit=True),
}
