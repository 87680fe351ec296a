"""What an update does when the GPU runs out of memory."""

from dataclasses import dataclass

from ...errors import TextEnvError, warn
from ...models.policy import Policy
from ...models.versions import activation_checkpointing_enable

_MIN_PACK_TOKENS = 256


@dataclass
class MemorySaver:
    """Both of its remedies change results only by rounding, and last until the process ends."""

    halvings: int = 0

    def limit(self, pack_tokens: int) -> int:
        return pack_tokens >> self.halvings

    def save_more(self, policy: Policy, pack_tokens: int, longest: int) -> None:
        """Make packs smaller. If one long context is the cause, recompute activations instead."""
        model, limit = policy.model, self.limit(pack_tokens)
        can_checkpoint = model.supports_gradient_checkpointing and not model.is_gradient_checkpointing
        can_halve = limit > _MIN_PACK_TOKENS
        # The other processes of a sharded model have gone on with their passes.
        if policy.is_sharded or not (can_halve or can_checkpoint):
            raise TextEnvError(
                f"The update ran out of memory on contexts of up to {longest:,} tokens. Lower --max_length "
                "or --pack_tokens, or try --gradient_checkpointing or --load_in_4bit, and resume."
            )
        if can_checkpoint and (longest >= limit or not can_halve):
            activation_checkpointing_enable(model)
            warn("The update ran out of memory, so it goes on with gradient checkpointing.")
        else:
            self.halvings += 1
            warn(f"The update ran out of memory, so it goes on with packs of {limit // 2:,} tokens.")
