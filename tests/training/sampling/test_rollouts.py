import threading

import pytest

from tests import tiny
from tests.vllm_stand_in import StandIn
from text_env import Algorithm, Callback, Run, Task, train


@pytest.fixture
def overlapped(toy_model, in_tmp):
    with StandIn(toy_model) as server:
        settings = {"use_vllm": True, "vllm_server_base_url": server.url, "overlap_rollouts": True}
        yield settings | {"model_name_or_path": toy_model, "output_dir": "run"}


@pytest.mark.long
def test_overlapped_episodes_are_at_most_one_step_old_and_still_teach_the_task(overlapped):
    run = train(tiny.task, max_steps=30, eval_steps=10, validation_episodes=16, **overlapped)
    versions = [
        {episode.policy_version for episode in run.episodes(f"step-{step:06}")} for step in range(1, 31)
    ]
    assert versions == [{0}, *({step} for step in range(29))]
    assert {episode.policy_version for episode in run.episodes("validation-000010")} == {10}
    first, second = run.metrics[:2]
    assert (first["sampling/staleness"], second["sampling/staleness"], second["replay_gap"]) == (0, 1, None)
    assert first["replay_gap"] < 1e-4 < second["sampling/sampling_logp_difference/max"]
    assert run.metrics[-1]["validation/mean"] > 0.8


def test_reward_functions_stay_on_the_main_thread(overlapped):
    def on_main(completions):
        return [threading.current_thread() is threading.main_thread()] * len(completions)

    task = Task(simulation=tiny.Guess, reward_funcs=[on_main], prompt="", defaults=tiny.task.defaults)
    assert [line["components/on_main"] for line in train(task, **overlapped).metrics] == [1, 1]


class Waits(Algorithm):
    """Its first update goes on only once the next step's episodes have begun."""

    def __init__(self, then):
        self.starts, self.then = threading.Semaphore(0), then

    def advantages(self, groups, kl_coef):
        assert all(self.starts.acquire(timeout=60) for _ in range(17))
        self.then()
        return [episode.score for group in groups for episode in group]


def counted_by(algorithm, closed):
    class Counted(tiny.Guess):
        def start(self, seed):
            algorithm.starts.release()
            closed[seed] = False
            self.seed = seed
            return super().start(seed)

        def close(self):
            closed[self.seed] = True

    return tiny.toy_task(Counted)


def test_the_next_rollout_runs_during_the_update_and_an_interrupt_ends_both(overlapped):
    closed = {}

    class Drains(Callback):
        def on_train_begin(self, trainer):  # The prompts were checked with further episodes.
            algorithm.starts = threading.Semaphore(0)

    def interrupt():
        raise KeyboardInterrupt

    algorithm = Waits(interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(counted_by(algorithm, closed), algorithm=algorithm, callbacks=[Drains()], **overlapped)
    assert all(closed.values())
    assert not Run.open("run").metrics
