"""Initial weights that tell a new model which numbers are close to each other."""

import re

import torch
from torch import Tensor
from transformers import LlamaForCausalLM

_NUMBER_TOKEN = re.compile(r"(\D*?)(-?\d+(\.\d*)?)")
# Adam moves every weight equally fast, so a large embedding keeps its direction, and a small one does not.
_LASTING, _FLEETING = 10.0, 0.2
# The waves are over a quantity's logarithm. Faster ones would make samples too alike for RL to explore.
_FREQUENCIES = 0.5, 3.5, 6
_SMALL_QUANTITY = 3  # This is added before the logarithm, so that 0, 1 and 2 are neighbours too.


@torch.no_grad()
def embed_quantities(model: LlamaForCausalLM, tokens: dict[str, int]) -> None:
    """Make the embeddings and the LM head smooth functions of a number's size.

    The model then writes a number by sampling near an estimate, and a reward for one number also moves its
    neighbours. The rows are large and the final norm is small, so that training keeps them smooth.
    """
    sizes = {index: float(token) for token, index in tokens.items() if token.isascii() and token.isdigit()}
    ids, sizes_N = list(sizes), torch.tensor(list(sizes.values()))
    frequencies_F = torch.linspace(*_FREQUENCIES)
    amplitudes_F = (frequencies_F * frequencies_F.reciprocal().sum()).rsqrt()
    angles_NF = (sizes_N[:, None] + _SMALL_QUANTITY).log() * frequencies_F
    waves = amplitudes_F * angles_NF.cos(), amplitudes_F * angles_NF.sin(), torch.ones(len(ids), 1)
    features_NK, width = torch.cat(waves, 1), model.config.hidden_size
    directions_KD = torch.linalg.qr(torch.randn(width, features_NK.shape[1])).Q.T * width**0.5
    for weight_VD, scale in (model.model.embed_tokens.weight, 0.5), (model.lm_head.weight, 1.0):
        weight_VD.normal_(0, scale)
        weight_VD[ids] = scale * features_NK @ directions_KD
    # A small number is often a name too, such as that of a round, so it also gets a direction of its own.
    own_ND = torch.randn(len(ids), width) * _SMALL_QUANTITY / (sizes_N[:, None] + _SMALL_QUANTITY)
    model.model.embed_tokens.weight[ids] += own_ND
    model.model.norm.weight.fill_(0.25)


@torch.no_grad()
def embed_observed_numbers(embeddings_VD: Tensor, tokens: dict[str, int]) -> None:
    """Give close fractions close embeddings, so that what is learnt of one holds for its neighbours.

    A whole number may name a state or a thing, so most of its embedding stays its own. The tokens for a
    number's later digits start nearly alike, because those digits are usually noise.
    """
    scales_S, std = 3.0 ** torch.arange(-5, 6), embeddings_VD.std()
    directions_SD = std / 2 * torch.randn(len(scales_S), embeddings_VD.shape[1])
    by_text: dict[str, Tensor] = {}
    for token, index in sorted(tokens.items()):
        if match := _NUMBER_TOKEN.fullmatch(token):
            text, number, fraction = match.groups()
            own_D = embeddings_VD[index]
            shared_D = by_text.setdefault(text, std / 2 * torch.randn_like(own_D))
            size_D = (float(number) / scales_S).tanh() @ directions_SD * bool(text)
            if text and not fraction:
                embeddings_VD[index] = _FLEETING * (shared_D + 0.3 * size_D + own_D)
            else:
                embeddings_VD[index] = _LASTING * (shared_D + size_D + 0.1 * own_D)
