"""The checks and their sizes, as plain data."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

STEPS = 2
"""The first step warms the device up, and the second is timed."""
LEARNING_RATE = 3e-4
GROUP = 8


@dataclass(frozen=True)
class Shape:
    """The shape of a model with random weights."""

    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_value_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151_936
    is_tied: bool = True
    architecture: str = "qwen3"
    options: dict[str, Any] = field(default_factory=dict)

    def tiny(self) -> "Shape":
        """Keep the architecture, and whether the embeddings are tied."""
        layers = 4 if self.architecture == HYBRID.architecture else 1  # Every fourth layer has attention.
        options = {name: min(value, 8) for name, value in self.options.items()}
        return Shape(
            f"tiny-{self.name}", layers, 64, 128, 8, 2, 8, 256, self.is_tied, self.architecture, options
        )


SMALL = Shape("1.7B", layers=28, width=2048, mlp_width=6144, heads=16)
LARGE = Shape("8B", layers=36, width=4096, mlp_width=12_288, heads=32, is_tied=False)
HYBRID = replace(
    Shape("hybrid", layers=24, width=2048, mlp_width=6144, heads=8, key_value_heads=2, head_size=256),
    architecture="qwen3_5_text",
    options={"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
)
EXPERTS = replace(
    Shape("experts", layers=8, width=2048, mlp_width=6144, heads=16),
    architecture="qwen3_moe",
    options={"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
)


@dataclass(frozen=True)
class Work:
    """The work of one step. The lengths are in tokens."""

    episodes: int = 32
    prompt_length: int = 512
    turns: int = 3
    turn_length: int = 32
    reply_length: int = 16
    """The length of the reply to a turn. A problem has between one and two times as many tokens."""
    micro_batch_tokens: int = 3072
    """This limits a baseline's backward passes. At 8B, their activations then take about 35 GB."""


ONE_LONG_TURN = Work(episodes=64, turns=1, turn_length=512)
LONG_EPISODES = Work(episodes=GROUP, prompt_length=3000, turns=4, turn_length=16, reply_length=1000)


@dataclass(frozen=True)
class Check:
    shape: Shape
    work: Work
    against: tuple[Literal["plain", "generate", "trl", "floor", "resumed"], ...] = ()
    algorithm: str = "grpo"
    dtype: str = "bfloat16"
    gigabytes: int | None = None
    """The run may use this much of the GPU's memory, less what CUDA itself takes."""
    settings: dict[str, Any] = field(default_factory=dict)

    def at_tiny_size(self) -> "Check":
        work = Work(GROUP, 16, self.work.turns, turn_length=2, reply_length=1, micro_batch_tokens=64)
        return replace(self, shape=self.shape.tiny(), work=work, settings=self.settings | {"pack_tokens": 64})


# A run of the default length compiles, and these are too short to choose that themselves.
_COMPILED = {"torch_compile": True}
CHECKS = {
    "1.7b": Check(SMALL, ONE_LONG_TURN, ("plain", "floor", "trl"), settings=_COMPILED),
    # float32 has little rounding error, so it shows small faults that bfloat16 would hide.
    "1.7b-ppo-float32": Check(SMALL, Work(), ("plain",), "ppo", "float32", settings=_COMPILED),
    "1.7b-padded": Check(SMALL, Work(), ("plain", "generate"), settings={"fast_path": False}),
    "1.7b-resume": Check(
        SMALL, Work(), ("resumed",), "ppo", settings={"kl_coef": 0.05, "gradient_checkpointing": True}
    ),
    "hybrid": Check(HYBRID, ONE_LONG_TURN, settings=_COMPILED),
    "experts": Check(EXPERTS, Work(), ("generate",), settings=_COMPILED),
    "8b": Check(LARGE, ONE_LONG_TURN, ("floor", "trl"), settings=_COMPILED),
    "8b-in-24gb": Check(LARGE, LONG_EPISODES, gigabytes=24),
    "8b-4bit-in-16gb": Check(LARGE, LONG_EPISODES, gigabytes=16, settings={"load_in_4bit": True}),
}
