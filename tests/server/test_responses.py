from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.programs import DOUBLE, ask, client, doubler, doubling, play, reciting, user
from tests.serving import random_player, served
from text_env.server.requests import ApiError
from text_env.server.responses import store

TOOL = {"type": "function", **DOUBLE["function"]}


def respond(llm, items, stream=False, **options):
    """A stream goes through the client's own accumulator, which checks the order of the events."""
    responses = client(llm).responses
    if not stream:
        return responses.create(model=llm.model, input=items, **options)
    with responses.stream(model=llm.model, input=items, **options) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        response = events.get_final_response()
        assert response.output_text == text
        return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_an_episode_has_the_tokens_that_it_has_over_chat_completions(by_id, stream):
    def program(row, llm):
        question = [user([{"type": "input_text", "text": "Double 4."}])]
        first = respond(llm, question, stream, tools=[TOOL])
        items = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "8"}]
        if by_id:
            second = respond(llm, items, stream, tools=[TOOL], previous_response_id=first.id)
        else:
            second = respond(llm, question + first.output + items, stream, tools=[TOOL])
        assert [item.type for item in first.output + second.output] == [
            "reasoning",
            "function_call",
            "reasoning",
            "message",
        ]
        return {"right": second.output_text == "It is 8."}

    def thinker():
        return reciting(lambda prompt: f"<think>\nHm.\n</think>\n\n{doubler(prompt)}", "qwen3")

    (actual,), (expected,) = play(program, thinker()), play(doubling, thinker())
    assert (actual.score, actual.calls) == (1, expected.calls)
    assert [h.segments for h in actual.histories] == [h.segments for h in expected.histories]


def test_a_served_reply_streams_in_parts_and_instructions_hold_for_one_request():
    player = reciting("<think>\n" + "Hm. " * 12 + "\n</think>\n\n" + "Well. " * 12, "qwen3")
    with served(player) as llm:
        first = respond(llm, "Hi.", stream=True, instructions="Be kind.")
        kinds = [event.type for event in client(llm).responses.create(input="Hi.", stream=True)]
        respond(llm, "Again.", previous_response_id=first.id)
        cut = respond(llm, "Hi.", max_output_tokens=3, store=False)
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            respond(llm, "Again.", previous_response_id=cut.id)
    assert (first.output[0].content[0].text, first.output_text) == (
        ("Hm. " * 12).strip(),
        ("Well. " * 12).strip(),
    )
    assert min(kinds.count(f"response.{kind}_text.delta") for kind in ("reasoning", "output")) > 1
    prompts = [player.tokenizer.decode(batch[0].prompt_ids) for batch in player.engine.batches]
    assert ["Be kind." in prompt for prompt in prompts] == [True, False, False, False]
    assert "Well." in prompts[2]
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "runs no tools, so it has no web_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item of the type item_reference"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "part of the type input_file"),
        ({"input": [7]}, "list of items"),
        ({"input": []}, "must be a list"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": "8"}]}, "follows none"),
        ({"background": True}, "cannot honour background"),
        ({"conversation": "conv_1"}, "cannot honour conversation"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with served(reciting("Hello.")) as llm, pytest.raises(openai.BadRequestError, match=message):
        client(llm).responses.create(**{"input": "Hi."} | options)


def test_a_stored_response_belongs_to_its_key_and_the_oldest_is_forgotten(monkeypatch):
    monkeypatch.setattr(store, "_MAX_BYTES", 100)
    responses = store.ResponseStore()
    for name in "abc":
        responses.keep("mine", name, [user(name)])
    assert responses.items("mine", "c") == [user("c")]
    for key, name in ("theirs", "c"), ("mine", "a"):
        with pytest.raises(ApiError, match="not stored"):
            responses.items(key, name)


@pytest.mark.long
def test_an_episodes_parallel_requests_share_a_batch_and_keep_their_draws():
    def episode(workers):
        def program(row, llm):
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(lambda text: ask(llm, text), ["One.", "Two.", "Two.", "Three."]))
            return 0

        player, sizes = random_player(max_new_tokens=150), []
        player.eos_ids, step = frozenset(), player.engine.step
        player.engine.step = lambda **o: sizes.append(len(player.engine._scheduler.running)) or step(**o)
        (played,) = play(program, player)
        return sorted(history.token_ids for history in played.histories), max(sizes)

    (one_by_one, one), (together, most) = episode(1), episode(4)
    assert one == 1 < most
    assert together == one_by_one
    assert len(set(map(tuple, together))) == 4
