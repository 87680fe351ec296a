"""Running ahead is what the engine does on a GPU. These tests switch it on for the CPU."""

from collections import deque
from itertools import pairwise

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from text_env.engines.engine import GenerationRequest, SamplingParams
from text_env.engines.local import LocalEngine
from text_env.errors import TextEnvError
from text_env.models.decoding import cuda_graphs
from text_env.models.policy import Policy

PROMPTS = [[1, 2, 3], [1, 2, 3], [1, 2, 3], [1, 2, 0, 0], [3]]


class ForceAfterTwo:
    stop_strings = ()

    def __init__(self):
        self.forced = deque()

    def should_stop(self, token):
        if token == 2 and not self.forced:
            self.forced.extend([1, 0, 1])
        return False


def engine_of(model, steps, **options):
    engine = LocalEngine(Policy(model), **options)
    torch.nn.init.ones_(engine.policy.value_head.weight)
    engine.run_ahead_steps = steps
    return engine


def three_turns(engine, sampling):
    contexts, results = PROMPTS, []
    with engine.session():
        for turn in range(3):
            requests = [
                GenerationRequest(
                    ids,
                    13 + row,
                    sampling(row),
                    (row,),
                    frozenset([4]),
                    ForceAfterTwo() if turn == 1 else None,
                )
                for row, ids in enumerate(contexts)
            ]
            results += (generations := engine.generate(requests))
            contexts = [[*generation.context, 5] for generation in generations]
    return results


@pytest.mark.parametrize("cache_tokens", [60, 2**14])
@pytest.mark.parametrize(
    "sampling",
    [
        lambda _: SamplingParams(0),
        lambda _: SamplingParams(2, 6, 0.95),
        lambda row: SamplingParams(1 + row % 2),
    ],
)
def test_running_ahead_changes_no_token_and_no_number(sampling, cache_tokens):
    model = tiny.model("llama", vocabulary=8).double()
    plain, ahead = (three_turns(engine_of(model, n, cache_tokens=cache_tokens), sampling) for n in (1, 5))
    assert sampling(0).temperature == 0 or any(generation.forced for generation in plain)
    for expected, actual in zip(plain, ahead, strict=True):
        assert (actual.token_ids, actual.forced) == (expected.token_ids, expected.forced)
        assert actual.logprobs + actual.values == pytest.approx(expected.logprobs + expected.values, abs=1e-5)


def test_rows_that_began_alike_are_still_cached_at_the_next_turn():
    engine, fed = engine_of(tiny.model("llama", vocabulary=3), 8), []
    with engine.session():
        generations = engine.generate([GenerationRequest([1, 2], 17, seed=(row,)) for row in range(8)])
        assert len({generation.token_ids[0] for generation in generations}) < 8
        embeddings = engine.policy.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
        engine.generate([GenerationRequest(generation.context, 1) for generation in generations])
    assert fed == [len({tuple(generation.context) for generation in generations})]


def test_no_pass_goes_past_the_context_window():
    engine = engine_of(tiny.model("gpt2", n_positions=16), 8)
    generations = engine.generate([GenerationRequest([1] * length, 16 - length) for length in (2, 11)])
    assert [len(generation.context) for generation in generations] == [16, 16]


def test_logits_that_are_not_finite_stop_the_engine():
    engine = engine_of(tiny.model("llama"), 8)
    with engine.session():
        engine.add(GenerationRequest([1, 2], 9))
        engine.step()
        engine.policy.model.model.norm.weight.data.fill_(torch.nan)
        with pytest.raises(TextEnvError, match="not finite"):
            engine.step()


class Operations(TorchDispatchMode):
    """Records each operation with the shapes of its inputs. A new list begins at every forward pass."""

    def __init__(self):
        super().__init__()
        self.passes = [[]]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.passes[-1].append((str(operation), [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return operation(*args, **(kwargs or {}))


class HostTransfers(TorchFunctionMode):
    """Adds the calls that move numbers between the host and a device, which a CPU never dispatches."""

    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in (
            "tolist",
            "item",
            "numpy",
            "cpu",
            "tensor",
            "__bool__",
            "__int__",
            "nonzero",
        ):
            self.operations.passes[-1].append(("host", function.__name__))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", tiny.FAST)
def test_the_passes_have_equal_shapes_and_never_meet_the_host(architecture):
    config = LoraConfig(target_modules="all-linear", fan_in_fan_out=architecture == "gpt2")
    engine = engine_of(get_peft_model(tiny.model(architecture).bfloat16(), config), 8)
    with engine.session():
        for row, prompt in enumerate(PROMPTS):
            engine.add(GenerationRequest(prompt * 40, 9, SamplingParams(0.7, 5, 0.9), (row,)))
        engine.step()
        embeddings = engine.policy.model.get_input_embeddings()
        with Operations() as recorded, HostTransfers(recorded):
            embeddings.register_forward_pre_hook(lambda *_: recorded.passes.append([]))
            assert len(engine.step()) == len(PROMPTS)
    # The first pass may enlarge the store of hidden states, and the last is followed by the one transfer.
    _, _, *middle, last = recorded.passes
    assert len(middle) == 6
    assert all(first == second for first, second in pairwise(middle))
    assert not [entry for entry in middle[0] if entry[0] == "host" or "_local_scalar" in entry[0]]
    assert ("host", "tolist") in last


def test_one_recorded_pass_serves_later_batches_until_the_cache_moves(monkeypatch):
    """A graph reads fixed addresses, and a replay overwrites its output. This stand-in does the same."""
    recordings = []

    def recorded(_, forward):
        recordings.append(output := forward())
        return lambda: output.copy_(forward())

    def logprobs(steps):
        engine, contexts, numbers = engine_of(model, steps), [[1] * 60 + ids for ids in PROMPTS], []
        with engine.session():
            for turn in range(6):
                requests = [GenerationRequest(ids, 9 + row, seed=(row,)) for row, ids in enumerate(contexts)]
                generations = engine.generate(requests)
                numbers += [number for generation in generations for number in generation.logprobs]
                contexts = [generation.context for generation in generations][turn % 2 :]
        return numbers

    monkeypatch.setattr(cuda_graphs, "recorded", recorded)
    model = tiny.model("llama").double()
    assert logprobs(4) == pytest.approx(logprobs(1), abs=1e-5)
    assert (
        1 < len(recordings) <= 4
    )  # There were 18 runs of passes, and the cache grew to four times its size.
