"""The critic's value head, which reads the same hidden state as the LM head."""

import torch
from torch import Tensor, nn

from .passes import Model


class ValueHead(nn.Linear):
    """A linear layer, with a layer norm and a hidden layer before it unless `hidden_size` is 0.

    It starts at zero, so that the first advantages carry no noise from a random critic.
    """

    def __init__(self, model: Model, hidden_size: int = 0) -> None:
        width = model.get_output_embeddings().weight.shape[1]
        device, dtype = model.device, torch.promote_types(model.dtype, torch.float32)
        super().__init__(hidden_size or width, 1, device=device, dtype=dtype)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        layers = (nn.LayerNorm(width), nn.Linear(width, hidden_size), nn.GELU()) if hidden_size else ()
        self.hidden = nn.Sequential(*layers).to(device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.hidden(input))
