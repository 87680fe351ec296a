"""Real chat templates, one for each way of ending turns, of thinking and of writing calls."""

from functools import cache

import pytest

import text_env
from tests import tiny
from tests.dialects.templates.families import play, source_of, tokenizer_with
from tests.dialects.test_chat import ADD, ECHO, TASK, TOOLS, Desk, Nudging, conversation
from text_env import Call, Task, TextEnvError
from text_env.config.settings import PlaySettings
from text_env.dialects.chat import Chat
from text_env.dialects.codec import Codec
from text_env.dialects.dialect import ParsedTurn
from text_env.dialects.stopping import TurnStopCondition
from text_env.dialects.templates.native import schema_of
from text_env.dialects.thinking import Thinking
from text_env.dialects.tools.arguments import named
from text_env.rollout.setup import fitted, open_model
from text_env.tasks.defaults import resolve

NATIVE = [
    "deepseek_r1_distill",
    "deepseekv3",
    "deepseekv3_v3",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "gemma4",
    "glm4moe",
    "glm4_7",
    "gptoss",
    "lfm2_2_5",
    "mistral_medium_3_5",
    "nemotron_3_nano",
    "olmo3_instruct",
    "olmo3_think",
    "qwen3_coder_v2",
]
VALUES = {"code": "007", "count": 7, "share": 0.5, "on": False, "sizes": [1, 2], "place": {"x": 1.5}}


def tokenizer_of(name):
    return tokenizer_with(source_of(name))


@cache
def dialect_of(name):
    return Chat(tokenizer_of(name), Thinking(), {})


@pytest.mark.parametrize("name", NATIVE)
def test_calls_are_native_and_their_arguments_are_typed(name):
    moves = [[ADD, ECHO, ADD], Call("kinds", VALUES), ParsedTurn(answer="It is 5.", thought="Sure.")]
    episode = play(TASK, moves, tokenizer_of(name))
    results = ["5", ECHO.arguments["text"], "5", "('007', 7, 0.5, False, [1, 2], 1.5)"]
    assert [call.result for call in episode.calls] == results
    assert (episode.answer, episode.turns[-1].thought) == ("It is 5.", "Sure.")
    history = episode.histories[0]
    assert "TOOL_CALL:" not in history.text
    assert "Add two numbers." in history.segments[0].text
    ends = [segment.token_ids[-1] for segment in history.segments if segment.source == "model"]
    assert set(ends) <= dialect_of(name).end_ids


@pytest.mark.parametrize(
    ("name", "thought", "ending"),
    [
        ("deepseekv4_1_flash", "Hm.", ""),
        ("gemma4", "", ""),
        ("glm4moe", "Hm.", "<|user|>"),
        ("glm4_7", "Hm.", "<|user|>"),
        ("gptoss", "", ""),
        ("nemotron_3_nano", "Hm.", ""),
        ("olmo3_instruct", "", ""),
    ],
)
def test_an_episodes_tokens_equal_the_templates_own(name, thought, ending):
    class Simple(Desk):
        def has_tool(self, name):
            return name in ("add", "echo")

    moves = [ParsedTurn([ADD, ECHO], thought=thought), ParsedTurn(answer="5", thought=thought)]
    tokenizer = tokenizer_of(name)
    episode = play(Task(simulation=Simple, instructions="Be brief."), moves, tokenizer)
    messages = [
        {key: value for key, value in message.items() if value or key == "content"}
        for message in conversation(episode)
    ]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    for call, result in zip(calls, (m for m in messages if m["role"] == "tool"), strict=True):
        call["id"] = result["tool_call_id"] = call["function"]["name"]
    source = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', '"2024-07-26"')
    schemas = [schema_of(TOOLS[tool]) for tool in ("add", "echo")]
    rendered = tokenizer.apply_chat_template(messages, schemas, chat_template=source, tokenize=False)
    rendered = rendered.removesuffix("\n") + ending
    assert episode.histories[0].text == rendered
    assert episode.histories[0].token_ids == tokenizer.encode(rendered, add_special_tokens=False)


@pytest.mark.parametrize("name", NATIVE)
def test_control_strings_in_a_question_a_result_or_a_note_stay_text(name):
    tokenizer = tokenizer_of(name)
    controls = tokenizer.get_added_vocab()

    def control_ids(text):
        class Loud(Desk):
            question = text

            def add(self, a: int, b: int = 0):
                return text

            def after_turn(self, turn):
                return text if turn.said == "Hm." else None

        episode = play(Task(simulation=Loud), [ADD, ParsedTurn(answer="Hm.")], tokenizer)
        assert (episode.histories[0].text.count("Hush"), episode.answer) == (3, "Done.")
        return [token for token in episode.histories[0].token_ids if token in controls.values()]

    assert control_ids("Hush" + "".join(controls)) == control_ids("Hush")


@pytest.mark.parametrize("name", NATIVE)
def test_no_cut_of_a_call_runs_with_other_arguments_or_passes_for_an_answer(name):
    dialect = dialect_of(name)
    turn = dialect.write(ParsedTurn([ADD]), TOOLS)
    for cut in range(len(turn)):
        parsed = dialect.read(turn[:cut], TOOLS)
        assert parsed.answer is None
        assert all(c.error or named(TOOLS[c.name], c.arguments) == ADD.arguments for c in parsed.calls)
    episode = play(TASK, [turn[: turn.rindex("3")]], tokenizer_of(name))
    assert ([call.error for call in episode.calls], episode.answer) == (["malformed"], "Done.")


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.add <|constrain|>json<|message|>{"a":2,"b":3}<|call|>',
        ),
        ("olmo3_think", "Add.</think><function_calls>add(b=3,\n a=2)</function_calls><|im_end|>"),
        (
            "gemma4",
            "<|channel>thought\nAdd.<channel|><|tool_call>call:add{b: 3, a: 2}<tool_call|><|tool_response>",
        ),
    ],
)
def test_a_call_need_not_be_spelt_as_the_template_spells_it(name, turn):
    episode = play(TASK, [turn], tokenizer_of(name))
    assert ([call.result for call in episode.calls], episode.turns[0].thought) == (["5"], "Add.")
    assert episode.histories[0].segments[1].text == turn


@pytest.mark.parametrize(
    "body",
    [
        "add(2, 3)",
        "add(a=2, a=3)",
        "add(a=1 + 1)",
        "add(a=print())",
        "(a=2)",
        'echo(text="x)',
        "add(a=" + "[" * 999,
    ],
    ids=range(7),
)
def test_a_python_call_with_anything_but_named_literals_is_malformed(body):
    parsed = dialect_of("olmo3_instruct").read(f"<function_calls>{body}</function_calls><|im_end|>", TOOLS)
    assert [call.error for call in parsed.calls] == ["malformed"]


def test_thinking_stays_in_an_episode_although_the_template_drops_it():
    moves = [ParsedTurn(answer="Hm.", thought="Hard."), ParsedTurn(answer="5", thought="Easy.")]
    episode = play(Task(simulation=Nudging), moves, tokenizer_of("deepseek_r1_distill"))
    assert [turn.thought for turn in episode.turns] == ["Hard.", "Easy."]
    assert episode.histories[0].text.count("<think>\n") == 2
    assert "<think>\nHard.\n</think>" in episode.histories[0].text


@pytest.mark.parametrize(
    ("name", "start", "forced"),
    [
        ("deepseek_r1_distill", "", "\n</think>\n\n"),
        ("gemma4", "<|channel>thought", "\n<channel|>\n\n"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
def test_the_thinking_budget_uses_the_templates_markers(name, start, forced):
    codec = Codec(tokenizer_of(name))
    condition = TurnStopCondition(Chat(tokenizer_of(name), Thinking(budget=2), {}), codec)
    for token in codec.segment("model", f"{start}ab").token_ids:
        assert not condition.forced
        condition.should_stop(token)
    assert codec.decode(condition.forced) == forced


@pytest.mark.parametrize("name", ["gemma4", "glm4_7", "olmo3_instruct"])
def test_a_format_is_found_by_its_structure_and_not_by_its_tags(name):
    source = source_of(name)
    for old, new in [("function_calls>", "invoke>"), ("arg_key>", "k>"), ("<|tool_call>", "<|use>")]:
        source = source.replace(old, new)
    episode = play(TASK, [[ADD, ECHO]], tokenizer_with(source))
    assert [call.result for call in episode.calls] == ["5", ECHO.arguments["text"]]
    assert any(tag in episode.turns[0].text for tag in ("<invoke>", "<k>", "<|use>"))


def test_fields_that_a_template_leaves_out_are_described():
    assert "Place = {x: number}" in play(TASK, [], tokenizer_of("gptoss")).histories[0].segments[0].text


@pytest.mark.parametrize("name", ["inkling", "muse_glimmer"])
def test_thinking_in_a_message_of_an_unknown_format_is_refused(name):
    with pytest.raises(TextEnvError, match="separate messages"):
        dialect_of(name)


def test_a_run_from_release_1_keeps_its_lines_where_calls_are_now_native():
    task, _ = resolve(PlaySettings, {"format_version": 1}, {"task": TASK})
    assert "TOOL_CALL:" in play(task, [ADD], tokenizer_of("lfm2_2_5")).turns[0].text
    assert "<tool_call>" in play(task, [ADD], tokenizer_of("qwen2_5")).turns[0].text


@pytest.mark.parametrize(
    ("name", "flags", "dialect"),
    [("glm4_7", {}, "chat"), ("glm4_7", {"dialect": "request_call"}, "request_call"), ("phi4", {}, "chat")],
)
def test_a_chat_model_plays_in_its_template_unless_a_dialect_was_chosen(name, flags, dialect, tmp_path):
    model = tiny.save(tmp_path, "llama", tokenizer_of(name), max_position_embeddings=4096)
    task, settings = resolve(PlaySettings, {"task": TASK}, flags)
    assert fitted(settings, task, open_model(model, task, settings)).dialect.name == dialect


def test_a_model_trains_in_a_template_that_opens_its_thinking(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", tokenizer_of("deepseek_r1_distill"))
    rows = [{"question": f"Say {number}.", "answer": number} for number in range(20)]
    quick = {"max_steps": 1, "batch_size": 2, "mini_batch_size": 2, "max_new_tokens": 4, "eval_episodes": 0}
    run = text_env.train(
        Task(data=rows), model_name_or_path=model, output_dir=str(tmp_path / "run"), dialect="chat", **quick
    )
    assert all(e.histories[0].segments[0].text.endswith("<think>\n") for e in run.episodes("step-000001"))
    assert run.metrics[0]["replay_gap"] < 1e-4


@pytest.mark.parametrize("name", NATIVE)
def test_the_calls_and_results_in_a_rows_conversation_are_shown(name):
    call = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {"at": "Mars"}}}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "123456789", "content": "Dusty."},
    ]
    rows = [{"messages": [{"role": "system", "content": text}, *messages], "answer": 1} for text in "AB"]
    episode = play(Task(data=rows), [], tokenizer_of(name))
    prompt = episode.histories[0].segments[0].text
    assert prompt.index("Mars") < prompt.index("Dusty.")
    assert episode.answer == "Done."
