import pytest
import torch

from text_env import TextEnvError
from text_env.engines.engine import SamplingParams
from text_env.engines.sampling import require_finite, sample_tokens

PROBS = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])
GRID = (torch.arange(10_000, dtype=torch.float64) + 0.5) / 10_000


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        (SamplingParams(), [1, 4, 0, 2, 3]),
        (SamplingParams(temperature=0.5), [1, 16, 0, 4, 9]),
        (SamplingParams(temperature=0), [0, 1, 0, 0, 0]),
        (SamplingParams(top_k=2), [0, 4, 0, 0, 3]),
        (SamplingParams(top_k=99), [1, 4, 0, 2, 3]),
        (SamplingParams(top_p=0.75), [0, 4, 0, 2, 3]),
        (SamplingParams(top_p=0.01), [0, 1, 0, 0, 0]),
        (SamplingParams(top_k=3, top_p=0.75), [0, 4, 0, 0, 3]),
    ],
)
def test_tokens_follow_the_filtered_distribution(params, weights):
    tokens, _ = sample_tokens(PROBS.log().expand(len(GRID), -1), GRID, params)
    shares = tokens.bincount(minlength=5) / len(GRID)
    torch.testing.assert_close(shares, torch.tensor(weights) / sum(weights), atol=2e-4, rtol=0)


def test_logprobs_are_after_temperature_and_before_the_filters():
    tokens, logprobs = sample_tokens(PROBS.log()[None], GRID[:1], SamplingParams(temperature=0.5, top_k=1))
    assert (tokens.item(), logprobs.exp().item()) == (1, pytest.approx(16 / 30))


def test_the_extreme_draws_never_pick_a_filtered_token():
    tokens, _ = sample_tokens(
        PROBS.log().expand(2, -1), torch.tensor([0, 1 - 2**-53], dtype=torch.float64), SamplingParams(top_k=1)
    )
    assert tokens.tolist() == [1, 1]


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(0), SamplingParams(top_k=2, top_p=0.5)])
def test_nan_logits_are_an_error(params):
    tokens, logprobs = sample_tokens(torch.full((1, 5), torch.nan), GRID[:1], params)
    assert 0 <= tokens.item() < 5  # The token may be fed to the model before the host sees it.
    with pytest.raises(TextEnvError, match="not finite"):
        require_finite(logprobs.tolist())


@pytest.mark.parametrize("vocabulary", [4096, 5001])
def test_a_large_vocabulary_draws_the_tokens_of_one_cumulative_sum(vocabulary):
    logits = 5 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    logits[:200] = logits[-3:] = -torch.inf
    uniforms = torch.cat([GRID[::20], torch.tensor([0, 1 - 2**-53], dtype=torch.float64)])
    tokens, logprobs = sample_tokens(logits.expand(len(uniforms), -1), uniforms, SamplingParams())
    cumulative = logits.double().softmax(0).cumsum(0)
    assert tokens[:-1].equal(torch.searchsorted(cumulative, uniforms[:-1], right=True))
    assert logprobs.isfinite().all()
    assert sample_tokens(logits[None] * torch.nan, GRID[:1], SamplingParams())[0] < vocabulary
