import json
import time
from dataclasses import replace
from itertools import count, repeat

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import chat, tiny
from tests.scripts import play_problems, scripted
from tests.trainers import logprobs_under, sampled, trainer_of
from text_env import Call, Problem, Simulation, Task, TextEnvError, tool, train
from text_env.algorithms.actions import contexts_of
from text_env.config.groups import WarmStartSettings
from text_env.config.settings import TrainSettings
from text_env.dialects.dialect import ParsedTurn
from text_env.records.episode import Reward
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env.rollout.runner import Runner
from text_env.runs.serialization import to_record
from text_env.tasks.defaults import resolve
from text_env.training.sft import warm_start
from text_env.training.sft.demonstrations import PlayedDemonstrations, Student
from text_env_tools.hospital.task import task as hospital_task

pytestmark = pytest.mark.usefixtures("in_tmp")
WARM = {"warm_start_episodes": 320, "warm_start_learning_rate": 1e-2}


def honest(_opening):
    return (yield Call("peek"))


def stubborn(_opening):
    yield Call("peek")
    return "red"


def toy():
    task = tiny.toy_task()
    task.policies = {"honest": honest, "stubborn": stubborn}
    return task


def demonstrations(source, tokenizer=None, task=None, **settings):
    task, resolved = resolve(TrainSettings, {"task": task or toy(), "warm_start": source, **settings})
    tokenizer = tokenizer or tiny.toy_tokenizer()

    def runner_for(script):
        return Runner.from_settings(task, resolved, ScriptedPlayer(script, tokenizer))

    source = PlayedDemonstrations(task, resolved.warm_start, resolved.seed)
    return list(source.play(Student(runner_for, resolved.dialect, resolved.sampling.max_new_tokens)))


def store(path, episodes):
    path.write_text("".join(json.dumps(to_record(episode)) + "\n" for episode in episodes))
    return str(path)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_policy_is_imitated_before_rl_and_becomes_the_reference(toy_model, use_peft):
    settings = {"eval_episodes": 50, "kl_coef": 0.1, "use_peft": use_peft, "temperature": 0.2}
    run = train(toy(), model_name_or_path=toy_model, warm_start="honest", **WARM, **settings)
    summary = run.summary
    assert summary["before"]["mean"] < 0.4 < 0.9 < summary["warm"]["mean"]
    assert summary["rl_difference"]["mean"] == pytest.approx(
        summary["after"]["mean"] - summary["warm"]["mean"]
    )
    assert run.metrics[0]["kl/reference"] == pytest.approx(0, abs=1e-4)
    episode = next(run.episodes("step-000002"))
    warm = AutoModelForCausalLM.from_pretrained(run.checkpoint(0))
    reference = [now - kl for now, kl in zip(sampled(episode), sampled(episode, "kls"), strict=True)]
    assert reference == pytest.approx(logprobs_under(warm, episode, temperature=0.2), abs=1e-4)


def test_the_loss_is_the_mean_likelihood_of_the_models_tokens_alone(toy_model):
    trainer = trainer_of(toy_model, temperature=0.5)
    episodes = demonstrations("honest", warm_start_episodes=4)
    labelled = [
        (h.tokens[None], torch.where(h.token_masks.bool(), h.tokens, -100)[None])
        for episode in episodes
        for h in episode.histories
    ]
    expected = sum(trainer.policy.model(ids, labels=labels).loss.item() for ids, labels in labelled) / 4
    settings = WarmStartSettings(warm_start_batch_size=4)
    (loss,) = warm_start.sft_batches(trainer.update, list(map(contexts_of, episodes)), settings, 1e-3, seed=0)
    assert loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
def test_a_runs_best_training_episodes_teach_another_model(toy_model):
    given = {"model_name_or_path": toy_model, "batch_size": 256, "mini_batch_size": 256}
    source = train(tiny.task, max_steps=4, eval_episodes=100, **given)
    wins = sum(e.score for step in range(1, 5) for e in source.episodes(f"step-00000{step}"))
    warm = {"warm_start": source.path, "warm_start_min_score": 1, "warm_start_epochs": 20, **WARM}
    run = train(tiny.task, max_steps=0, eval_episodes=50, **given, **warm)
    assert run.summary["warm_start"]["episodes"] == wins
    assert run.summary["after"]["mean"] > 0.8


def test_a_minimum_score_also_sifts_a_policys_episodes():
    episodes = demonstrations("stubborn", warm_start_episodes=10, warm_start_min_score=1)
    assert sorted(episode is None for episode in episodes) == 5 * [False] + 5 * [True]


def test_stored_turns_are_rendered_afresh_with_their_thinking_and_without_their_mistakes(tmp_path):
    turns = ["<request><nothing><call>", "<think>Look.</think>I look.<request><peek><call>", "red<submit>"]
    stored = chat.play(Task(simulation=tiny.Guess), turns, "plain", dialect="request_call")
    path = store(tmp_path / "episodes.jsonl", [stored])
    (episode,) = demonstrations(path, chat.tokenizer("qwen3_5_think"), dialect="chat", max_new_tokens=64)
    assert [segment.text for segment in episode.model_segments] == [
        "Look.\n</think>\n\nI look.\n\n<tool_call>\n<function=peek>\n</function>\n</tool_call><|im_end|>",
        "\n</think>\n\nred<|im_end|>",
    ]
    assert episode.score == 1


def test_episodes_of_another_task_are_not_imitated(toy_model, tmp_path):
    path = store(tmp_path / "episodes.jsonl", demonstrations("honest", warm_start_episodes=4))
    with pytest.raises(TextEnvError, match="is this their task, with their options"):
        train(tiny.task, model_name_or_path=toy_model, warm_start=path, task_args={"prize": 0.5})


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Did you mean 'honest'"), ("", "no scored training episode"), ('\n{"a": 1}\n', "Line 2 of")],
)
def test_a_wrong_source_is_refused_before_a_model_is_loaded(in_tmp, content, message):
    if content is not None:
        (in_tmp / "honesty").write_text(content)
    with pytest.raises(TextEnvError, match=message):
        train(toy(), model_name_or_path="no/such-model", warm_start="honesty")


def test_a_replay_stops_where_the_stored_turns_do(tmp_path):
    hospital = hospital_task(size="small")
    turns = ["<request><nothing><call>", "<request><advance_round><call>", "<request><nothing><call>"]
    stored = chat.play(hospital, turns, "plain", dialect="request_call", max_turns=3)
    path = store(tmp_path / "episodes.jsonl", [stored])
    (episode,) = demonstrations(path, chat.tokenizer("plain"), hospital, dialect="request_call")
    assert [turn.text for turn in episode.turns] == turns[1:2]


@pytest.mark.parametrize(
    ("scores", "kept"),
    [([0, 1, 0, 0], 1), ([-9, -1, -8.5, -2], 2), ([0.1, 0, 0.9, 1], 2), ([-3, -3, -3, -3], 4)],
)
def test_stored_failures_are_not_imitated_if_there_are_successes(tmp_path, scores, kept):
    episodes = demonstrations("honest", warm_start_episodes=4)
    stored = [
        replace(e, rewards=[Reward("reward", score)]) for e, score in zip(episodes, scores, strict=True)
    ]
    path, best = store(tmp_path / "e.jsonl", stored), sorted(stored, key=lambda e: -e.score)[:kept]
    assert [episode.problem for episode in demonstrations(path)] == [episode.problem for episode in best]
    assert len(demonstrations(path, warm_start_min_score=min(scores))) == 4


def test_a_source_of_wrong_answers_alone_is_refused(tmp_path):
    task = Task(data=[{"question": f"Say {n}.", "answer": n} for n in range(20)])
    stored = play_problems(task, scripted(stubborn), [next(task.problems("train"))])
    with pytest.raises(TextEnvError, match="has the right answer"):
        demonstrations(store(tmp_path / "e.jsonl", stored), task=task)


class Shop(Simulation):
    """Its customer gives another code each time, as a sampled model would."""

    codes = count(100)

    def start(self, seed):
        self.code, self.is_right = None, False
        return "Cancel my order."

    @tool
    def cancel(self, code: str):
        self.is_right = code == self.code
        return "Cancelled." if self.is_right else "Wrong code."

    def after_turn(self, turn):
        if self.code is None:
            self.code = f"C{next(self.codes)}"
            return self.code
        return None

    def finish(self, episode):
        return float(self.is_right)


def clerk(_opening):
    yield Call("cancel", {"code": (yield ParsedTurn(answer="Your code?"))})
    return "Done."


def test_a_turn_keeps_the_observation_that_it_responded_to(tmp_path):
    task, tokenizer = Task(simulation=Shop), chat.tokenizer("qwen2_5")
    stored = chat.play(task, clerk, "qwen2_5")
    (episode,) = demonstrations(store(tmp_path / "e.jsonl", [stored]), tokenizer, task, dialect="chat")
    assert episode.score == 1
    assert (episode.histories[0].token_ids, episode.histories[0].mask) == (
        stored.histories[0].token_ids,
        stored.histories[0].mask,
    )


def test_a_task_that_has_changed_is_not_taken_for_a_random_one(tmp_path):
    class Changed(Shop):
        codes = repeat(1)

    path = store(tmp_path / "e.jsonl", [chat.play(Task(simulation=Shop), clerk, "qwen2_5")])
    assert demonstrations(path, chat.tokenizer("qwen2_5"), Task(simulation=Changed), dialect="chat") == [None]


def test_a_turn_that_the_model_could_not_write_is_refused_before_a_folder_is_made(text_model, in_tmp):
    with pytest.raises(TextEnvError, match=r"A demonstration has a turn of \d+ tokens"):
        train(toy(), model_name_or_path=text_model, warm_start="honest")
    assert not (in_tmp / "runs").exists()


def test_a_file_that_an_editor_has_saved_gives_the_same_episodes(tmp_path):
    path = tmp_path / "episodes.jsonl"
    clean = demonstrations(store(path, demonstrations("honest", warm_start_episodes=3)))
    edited = path.read_text().replace('"value": 1.0', '"value": "1.0"').strip().replace("\n", "\r\n\r\n")
    path.write_bytes(edited.encode("utf-8-sig"))
    assert list(map(to_record, demonstrations(str(path)))) == list(map(to_record, clean))


def test_a_stored_episode_that_no_longer_fits_does_not_shift_the_later_ones(tmp_path):
    class Padded(tiny.Guess):
        def start(self, seed):
            return super().start(seed) * (20 if seed == 3 else 1)

    task = Task(simulation=Padded, prompt="", policies={"honest": honest})
    stored = play_problems(task, scripted(honest), [Problem("train", seed) for seed in range(8)])
    replayed = demonstrations(
        store(tmp_path / "e.jsonl", stored), None, task, max_length=10, max_new_tokens=2
    )
    assert [e and (e.problem.seed, e.score) for e in replayed] == [
        None if n == 3 else (n, 1) for n in range(8)
    ]


def test_demonstrations_that_share_a_random_generator_do_not_depend_on_timing(text_model):
    def demonstrations(slow):
        draws = iter(range(100))

        class Slow(Simulation):
            def start(self, seed):
                time.sleep(0.1 * (seed % 2 == slow))
                return "Go."

            @tool
            def say(self, number: int) -> str:
                """Say a number."""
                return "ok"

            def finish(self, episode):
                if episode.calls:
                    said[episode.problem.seed] = episode.calls[0].arguments
                return 1.0

        def counting(opening):
            yield Call("say", {"number": next(draws)})

        said, task = {}, Task(simulation=Slow, policies={"counting": counting})
        small = {"max_steps": 1, "batch_size": 2, "max_new_tokens": 16, "eval_episodes": 0}
        train(task, model_name_or_path=text_model, warm_start="counting", warm_start_episodes=8, **small)
        return said

    first = demonstrations(slow=0)
    assert {seed % 2 for seed in first} == {0, 1}
    assert first == demonstrations(slow=1)
