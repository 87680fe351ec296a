"""An encoder-decoder model as a policy. It always takes the padded path."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..models.forward import passes
from ..models.forward.passes import Model
from ..models.policy import Context, Policy


class Seq2SeqPolicy(Policy):
    """A context's first `encoded` tokens go to the encoder, and the rest follow the decoder's start token."""

    def _padded_states(self, contexts: Sequence[Context]) -> Tensor:
        device, start = self.model.device, decoder_start(self.model)
        ids, mask = passes.padded([c.token_ids[: c.encoded] for c in contexts], "right", device)
        decoder_ids, decoder_mask = passes.padded(
            [[start, *c.inputs[c.encoded :]] for c in contexts], "right", device
        )
        hidden = passes.hidden_states(
            self.model,
            input_ids=ids,
            attention_mask=mask,
            decoder_input_ids=decoder_ids,
            decoder_attention_mask=decoder_mask,
            use_cache=False,
        )
        rows = [row for row, context in enumerate(contexts) for _ in context.actions]
        return hidden[rows, [action - context.encoded for context in contexts for action in context.actions]]

    def values(self, hidden_TD: Tensor) -> Tensor:
        # T5 scales the decoder's output down before its LM head. The value head reads the unscaled output.
        scaled = getattr(self.model.config, "scale_decoder_outputs", False)
        return super().values(hidden_TD * hidden_TD.shape[-1] ** 0.5 if scaled else hidden_TD)


def decoder_start(model: Model) -> int:
    start = model.generation_config.decoder_start_token_id
    return int(model.config.decoder_start_token_id if start is None else start)


def policy_of(model: Model, value_head: nn.Linear | None = None) -> Policy:
    """Return the policy for a causal or seq2seq model, which may be inside a value-head wrapper."""
    model = getattr(model, "pretrained_model", model)
    return (Seq2SeqPolicy if model.config.is_encoder_decoder else Policy)(model, value_head=value_head)
