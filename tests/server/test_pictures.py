"""Requests with pictures, in training and behind `serve`."""

import gc

import openai
import pytest

import text_env
from tests import pictures
from tests.serving import serving
from text_env import Task
from text_env.inference.stored import StoredTask
from text_env.records.picture import data_url, is_picture_token
from text_env.tasks.pictures import read_picture

pytestmark = pytest.mark.usefixtures("in_tmp")


def url(seed, cut=None):
    return data_url(read_picture(pictures.picture(seed)).data[:cut], "png")


def asking(address):
    parts = [{"type": "text", "text": "Which?"}, {"type": "image_url", "image_url": {"url": address}}]
    return {"role": "user", "content": parts}


def test_a_program_trains_on_the_pictures_that_it_sends():
    def program(row, llm):
        client, messages = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key), []
        for seed in row["n"], 50:
            messages.append(asking(url(seed)))
            gc.collect()
            reply = client.chat.completions.create(model=llm.model, messages=messages).choices[0].message
            messages.append({"role": "assistant", "content": reply.content})
        return float(row["n"] % 2)

    task = Task(rollout=program, data=[{"n": n} for n in range(20)])
    settings = {"max_steps": 1, "batch_size": 2, "eval_episodes": 0, "max_new_tokens": 3}
    run = text_env.train(task, model=pictures.save("model", "gemma3"), **settings)
    assert run.metrics[0]["replay_gap"] < 1e-3
    for episode in run.episodes("step-000001"):
        assert sum(map(is_picture_token, episode.histories[-1].token_ids)) == 8


def test_both_apis_show_a_picture_and_refuse_what_is_not_one():
    runner, task, _ = StoredTask.of_model(pictures.save("model", "qwen2_5_vl"), None).load(
        (), {"temperature": 0}
    )
    with serving(runner, task) as llm:
        client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0)

        def reply(address):
            return client.chat.completions.create(model="mine", messages=[asking(address)], max_tokens=8)

        first, second = (reply(url(seed)).choices[0].message.content for seed in (1, 2))
        assert first != second
        parts = [{"type": "input_text", "text": "Which?"}, {"type": "input_image", "image_url": url(1)}]
        items = [{"role": "user", "content": parts}]
        assert client.responses.create(model="mine", input=items, max_output_tokens=8).output_text == first
        for address, message in (url(3, cut=200), "damaged"), ("model/config.json", "No URL or file"):
            with pytest.raises(openai.BadRequestError, match=message):
                reply(address)
