"""Runs with pictures, from the first step to an export."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForMultimodalLM, AutoProcessor

import text_env
from tests import chat, pictures, tiny
from text_env import Call, Task, TextEnvError
from text_env.cli.main import main
from text_env.records.picture import LABEL, is_picture_token

pytestmark = pytest.mark.usefixtures("in_tmp")
SETTINGS = {"batch_size": 4, "max_steps": 1, "eval_episodes": 0, "kl_coef": 0.1, "learning_rate": 1e-2}


def train(model, **settings):
    Path("gallery.py").write_text("from tests.pictures import task")
    return text_env.train("gallery.py", model=model, **SETTINGS | settings)


def tokens(run, name):
    return [[history.token_ids for history in episode.histories] for episode in run.episodes(name)]


@pytest.mark.parametrize(("family", "use_peft"), [("idefics3", True), ("gemma3", False), ("qwen3_5", False)])
@pytest.mark.long
def test_a_run_resumes_replays_and_is_played_again(family, use_peft):
    model = pictures.save("model", family)
    whole = train(model, use_peft=use_peft, max_steps=2, output_dir="whole")
    train(model, use_peft=use_peft, output_dir="run")
    if family == "gemma3":
        shutil.copytree("run/final", "alone")
    gc.collect()
    run = text_env.train(resume_from_checkpoint="run", max_steps=2)
    assert tokens(run, "step-000002") == tokens(whole, "step-000002")
    assert max(line["replay_gap"] for line in run.metrics) < 1e-3
    assert main(["replay", "run"]) == 0
    if family == "gemma3":
        shutil.rmtree(model)
    agent = text_env.load_agent("alone" if family == "gemma3" else run)
    assert agent.play(pictures.Gallery()).end == "done"
    asked = agent.ask([pictures.picture(5), "What is this?"])
    assert any(map(is_picture_token, asked.histories[0].token_ids))


@pytest.mark.long
def test_pictures_are_stored_once_and_shown_in_the_viewers(capsys):
    run = train(pictures.save("model", "llava"), tool_mode="process", batch_size=2, output_dir="run")
    named = {m[1] for e in run.episodes("step-000001") for h in e.histories for m in LABEL.finditer(h.text)}
    assert {file.name for file in Path("run/pictures").iterdir()} == named
    assert len(named) > 3
    assert main(["view", "run", "--step", "1", "--episode", "1"]) == 0
    assert "[picture 32x16 pictures/" in " ".join(capsys.readouterr().out.split())
    assert main(["view", "run", "--html", "page.html"]) == 0
    assert Path("page.html").read_text("utf-8").count("data:image/png;base64,") == len(named)


def test_pictures_count_towards_the_limit_on_transcripts():
    train(pictures.save("model", "llava"), max_transcript_mb=0.002, output_dir="run")
    assert 0 < sum(file.stat().st_size for file in Path("run/pictures").iterdir()) <= 2000


@pytest.mark.parametrize("dialect", ["chat", "request_call"])
@pytest.mark.parametrize(("side", "size"), [(10, 16), (20, 32), (200, 48)])
def test_the_size_suits_the_pictures_and_an_export_keeps_it(side, size, dialect):
    rows = [
        {"question": "Which?", "image": pictures.picture(n, (side, side)), "answer": "a"} for n in range(20)
    ]
    model = pictures.save("model", "idefics3")
    run = text_env.train(Task(data=rows), model=model, max_new_tokens=2, dialect=dialect, **SETTINGS)
    assert run.config["picture_size"] == size
    prompt = text_env.load_agent(run).ask([rows[0]["image"], "Which?"]).histories[0].segments[0]

    processor = AutoProcessor.from_pretrained(text_env.export(shutil.copytree(run.final, "copy"), "export"))
    content = [{"type": "image", "image": rows[0]["image"]}, {"type": "text", "text": "Which?"}]
    messages = [{"role": "user", "content": content}]
    (ids,) = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    assert ids == [processor.image_token_id if is_picture_token(t) else t for t in prompt.token_ids]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": True, "vllm_server_base_url": "http://127.0.0.1:1"}, "do not work with vLLM"),
        ({"fast_path": False}, "do not work with the padded path"),
        ({"fsdp": True}, "do not work with sharding"),
        ({"picture_size": 64}, "every picture the same size"),
    ],
)
def test_an_unsupported_combination_is_refused_before_the_run_begins(settings, message):
    with pytest.raises(TextEnvError, match=message):
        train(pictures.save("model", "llava"), output_dir="run", **settings)
    assert not Path("run").exists()


def test_a_model_that_reads_only_text_is_refused_before_the_run_begins():
    with pytest.raises(TextEnvError, match="reads only text"):
        train(tiny.save("model", "llama", chat.tokenizer("qwen2_5")), output_dir="run")
    assert not Path("run").exists()


def test_a_loaded_model_trains_with_its_processor_and_a_teacher():
    folder = pictures.save("model", "llava")
    model, processor = AutoModelForMultimodalLM.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    run = train(model, tokenizer=processor, teacher_model=folder, kl_coef=0)
    segments = [s for episode in run.episodes("step-000001") for s in episode.model_segments]
    assert max(abs(kl) for segment in segments for kl in segment.teacher_kls) < 1e-4
    assert text_env.load_agent(run).play(pictures.Gallery()).end == "done"


def test_a_warm_start_reads_the_pictures_of_chat_logs():
    Path("logs").mkdir()
    with Path("logs/logs.jsonl").open("w") as file:
        for n in range(2):
            pictures.picture(100 + n).save(f"logs/{n}.png")
            messages = [
                {"role": "user", "content": "<image>Which?"},
                {"role": "assistant", "content": "ab"[n]},
            ]
            print(json.dumps({"messages": messages, "images": [f"{n}.png"]}), file=file)
    # The held-out rows ask the same about other pictures.
    rows = [{"question": "Which?", "photo": pictures.picture(n), "answer": "a"} for n in range(20)]
    task = Task(data=rows, columns={"image": "photo"})
    settings = {"warm_start_epochs": 60, "warm_start_learning_rate": 3e-3, "use_peft": False, "max_steps": 0}
    model = pictures.save("model", "llava")
    run = text_env.train(task, model=model, warm_start="logs/logs.jsonl", eval_episodes=0, **settings)
    agent = text_env.load_agent(run, max_new_tokens=4)
    assert [agent.ask([pictures.picture(100 + n), "Which?"]).answer for n in range(2)] == ["a", "b"]


@pytest.mark.long
def test_a_warm_start_from_a_script_keeps_the_pictures_of_all_its_episodes():
    class Fresh(pictures.Gallery):
        def start(self, seed):
            super().start(seed)
            return np.asarray(pictures.picture(seed, (20, 20)))

    def expert(_):
        while True:
            yield Call("go", {"to": 2})

    task = Task(simulation=Fresh, policies={"expert": expert}, defaults=pictures.task.defaults)
    settings = {"warm_start_episodes": 4, "max_steps": 0, "eval_episodes": 0}
    run = text_env.train(task, model=pictures.save("model", "llava"), warm_start="expert", **settings)
    assert run.summary["warm_start"]["episodes"] == 4
    assert "error" not in {result.status for result in text_env.check(task, exploit_seconds=0, episodes=2)}
