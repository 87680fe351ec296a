import copy

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel
from trl import chat_template_utils as trl

from tests import chat
from text_env import Call, Outcome, Simulation, Task, TextEnvError, tool
from text_env.dialects.chat import Chat
from text_env.dialects.dialect import ParsedTurn
from text_env.dialects.templates.message_forms import tool_call
from text_env.dialects.templates.native import schema_of
from text_env.dialects.thinking import Thinking
from text_env.dialects.tools.arguments import named
from text_env.records.episode import Problem

TAGGED = [name for name in chat.NATIVE if name.startswith("qwen")]
ADD, ECHO = Call("add", {"a": 2, "b": 3}), Call("echo", {"text": 'Say "héllo"\ntwice.'})


class Place(BaseModel):
    x: float


class Desk(Simulation):
    question = "What is 2 + 3?"

    def start(self, seed):
        return self.question

    @tool
    def add(self, a: int, b: int = 0):
        """Add two numbers."""
        return a + b

    @tool
    def echo(self, text: str):
        """Repeat a text."""
        return text

    @tool
    def kinds(self, code: str, count: int, share: float, on: bool, sizes: list[int], place: Place):
        return repr((code, count, share, on, sizes, place.x))

    @tool
    def wipe(self):
        return Outcome("Wiped.", new_context="Again.")


class Nudging(Desk):
    def after_turn(self, turn):
        return "Go on." if turn.said == "Hm." else None


TASK = Task(simulation=Desk, instructions="Be brief.")
TOOLS = TASK.tools_for(TASK.new_simulation(Problem("train", 0)))


def conversation(episode):
    """The episode as messages, from its parsed record alone."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": Desk.question}]
    for turn in episode.turns:
        messages.append({"role": "assistant", "content": turn.said, "reasoning_content": turn.thought})
        if turn.calls:
            messages[-1]["tool_calls"] = [tool_call(call.name, call.arguments) for call in turn.calls]
        messages += [{"role": "tool", "content": call.result} for call in turn.calls]
        messages += [{"role": "user", "content": turn.note}] if turn.note else []
    return messages


def rendering(episode, name, template=None, **options):
    """The template's own, less the newline that follows the last turn."""
    schemas = [schema_of(tool) for tool in TOOLS.values()]
    return (
        chat.tokenizer(name)
        .apply_chat_template(
            conversation(episode), schemas, chat_template=template, tokenize=False, **options
        )
        .removesuffix("\n")
    )


def thoughtful(_opening):
    yield ParsedTurn([ADD, ECHO], said="Let me see.", thought="Two calls.")
    yield ParsedTurn([ADD], thought="Once more.")
    yield ParsedTurn(answer="It is 5.", thought="Done.")


@pytest.mark.parametrize(
    ("name", "policy", "options"),
    [
        ("qwen2_5", [[ADD, ECHO], ADD], {}),
        ("qwen3", thoughtful, {}),
        ("qwen3_5_think", thoughtful, {}),
        ("qwen3_5_think", [[ADD, ECHO], ADD], {"enable_thinking": False}),
        ("qwen3_5_nothink", [[ADD, ECHO], ADD], {}),
        ("qwen3_5_nothink", thoughtful, {"enable_thinking": True}),
        ("llama3_1", [[ADD, ECHO], ADD], {}),
        ("llama3_2", [[ADD, ECHO], ADD], {"date_string": "1 Jan 2030"}),
    ],
)
def test_an_episodes_tokens_equal_the_templates_own(name, policy, options):
    episode = chat.play(TASK, policy, name, chat_template_kwargs=options)
    assert [(call.name, call.result) for call in episode.calls] == [
        ("add", "5"),
        ("echo", ECHO.arguments["text"]),
        ("add", "5"),
    ]
    assert episode.end == "answer"
    assert len(episode.turns) == (4 if name.startswith("llama") else 3)
    rendered = rendering(episode, name, **options)
    assert episode.histories[0].text == rendered
    assert episode.histories[0].token_ids == chat.tokenizer(name).encode(rendered, add_special_tokens=False)


def test_no_token_spans_the_start_of_a_turn_as_no_sampled_one_could():
    episode, tokenizer = chat.play(TASK, [], "qwen3_5_think"), chat.tokenizer("qwen3_5_think")
    rendered = rendering(episode, "qwen3_5_think")
    before, marker, after = rendered.partition("<think>\n")
    assert episode.histories[0].token_ids == tokenizer.encode(before + marker) + tokenizer.encode(after)
    assert episode.histories[0].token_ids != tokenizer.encode(rendered)


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_qwen3_keeps_the_empty_thinking_blocks_that_its_template_drops(options):
    episode = chat.play(TASK, [ADD, ADD], "qwen3", chat_template_kwargs=options)
    text = episode.histories[0].text
    assert text == rendering(episode, "qwen3", trl.qwen3_training_chat_template, **options)
    assert text.replace("<think>\n\n</think>\n\n", "", 2) == rendering(episode, "qwen3", **options)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_a_nudge_is_a_users_message_and_earlier_thinking_stays(name):
    thought = "Hard." * name.startswith("qwen3")
    moves = [ParsedTurn(answer="Hm.", thought=thought), ParsedTurn(answer="5", thought=thought)]
    episode = chat.play(Task(simulation=Nudging, instructions="Be brief."), moves, name)
    kept = getattr(trl, f"{name}_training_chat_template") if thought else None
    assert (episode.answer, episode.histories[0].text) == ("5", rendering(episode, name, kept))


@pytest.mark.parametrize(("name", "dialect"), [("smollm2", "chat"), ("smollm2", "line"), ("qwen2_5", "line")])
def test_lines_stand_in_the_turns_of_a_template(name, dialect):
    episode = chat.play(TASK, [[ADD, ADD]], name, dialect=dialect)
    line = 'TOOL_CALL: {"tool_name": "add", "arguments": {"a": 2, "b": 3}}'
    history, tokenizer = episode.histories[0], chat.tokenizer(name)
    system = history.text.removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0]
    assert system.startswith("Be brief.\n\nTools:\nadd(a: integer, b?: integer): Add two numbers.")
    contents = [system, Desk.question, f"{line}\n{line}", "TOOL_RESULT: 5\nTOOL_RESULT: 5", "Done."]
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
    assert history.token_ids == tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_a_template_that_ends_its_last_turn_with_another_token_loses_no_result():
    episode = chat.play(TASK, [ADD], "phi3")
    assert (
        "<|end|>\n<|user|>\nTOOL_RESULT: 5<|end|>\n<|assistant|>\nDone.<|end|>" in episode.histories[0].text
    )
    assert episode.answer == "Done."


def test_a_template_with_no_system_role_gets_the_instructions_from_the_user():
    episode = chat.play(TASK, [ADD], "gemma")
    assert "<start_of_turn>user\nBe brief.\n\nTools:" in episode.histories[0].text
    assert (episode.calls[0].result, episode.answer) == ("5", "Done.")


@pytest.mark.parametrize("name", [*chat.NATIVE, "smollm2"])
def test_arguments_are_typed_by_the_schema(name):
    values = {"code": "007", "count": 7, "share": 0.5, "on": False, "sizes": [1, 2], "place": {"x": 1.5}}
    assert (
        chat.play(TASK, [Call("kinds", values)], name).calls[0].result
        == "('007', 7, 0.5, False, [1, 2], 1.5)"
    )


def written(name, *calls):
    return Chat(chat.tokenizer(name), Thinking(), {}).write(ParsedTurn(list(calls)), TOOLS)


@pytest.mark.parametrize("name", [*TAGGED, "smollm2"])
def test_a_malformed_call_costs_its_neighbours_nothing(name):
    turn = written(name, ADD, Call("echo", {"text": "BAD"}), Call("nothing"), Call("add", {"a": 1}))
    broken = turn.replace('"BAD"', "BAD").replace("BAD\n</parameter>", "BAD")
    calls = chat.play(TASK, [broken], name).calls
    assert [call.error for call in calls] == [None, "malformed", "unknown_tool", None]
    assert (calls[0].result, calls[3].result) == ("5", "1")


@pytest.mark.parametrize("name", [*chat.NATIVE, "smollm2"])
def test_a_nameless_call_is_answered(name):
    turn = written(name, ADD).replace('"add"', '""').replace("<function=add>", "")
    episode = chat.play(TASK, [turn], name)
    assert ([call.error for call in episode.calls], episode.end) == (["malformed"], "answer")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "smollm2"])
def test_no_cut_of_a_call_runs_with_other_arguments_or_passes_for_an_answer(name):
    dialect, turn = Chat(chat.tokenizer(name), Thinking(), {}), written(name, ADD)
    for cut in range(len(turn)):
        speech = dialect.read(turn[:cut], TOOLS)
        assert speech.answer is None
        assert all(
            call.error or named(TOOLS[call.name], call.arguments) == ADD.arguments for call in speech.calls
        )
    episode = chat.play(TASK, [turn[: turn.index("3")]], name)
    assert [call.error for call in episode.calls] == ["malformed"]
    assert episode.histories[0].segments[2].text.startswith(chat.tokenizer(name).eos_token)


def test_llama_3_is_told_of_its_one_call_and_may_use_its_python_tag():
    one = written("llama3_1", ADD).removesuffix("<|eot_id|>")
    turns = [f"<|python_tag|>{one}<|eom_id|>", f"{one}; {one}<|eot_id|>"]
    first, second = chat.play(TASK, turns, "llama3_1").calls
    assert (first.result, second.error) == ("5", "malformed")
    assert "one call a turn" in second.result


@pytest.mark.parametrize(
    ("turn", "result"),
    [
        ('{"type": "function", "name": "add", "parameters": {"a": 1}}', "1"),
        ('{"name": "add", "arguments": {"a": 1}}', "1"),
        ('I add. {"name": "add", "parameters": {"a": 1}}', "1"),
        ('The record is {"name": "Paris", "people": 2}', None),
    ],
)
def test_llama_3s_bare_calls_are_told_from_its_answers(turn, result):
    calls = chat.play(TASK, [f"{turn}<|eot_id|>"], "llama3_1").calls
    assert [call.result for call in calls] == [result] * bool(result)


def test_with_no_tools_an_object_is_an_answer():
    turn = '{"name": "Paris", "parameters": 2}'
    assert Chat(chat.tokenizer("llama3_1"), Thinking(), {}).read(f"{turn}<|eot_id|>", {}).answer == turn


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("qwen2_5", '{"name": "add", "args": {"a": 1}}'),
        ("qwen2_5", '{"name": "add", "arguments": [1]}'),
        ("qwen3_5_nothink", '<function=add>{"a": 1}</function>'),
        ("qwen3_5_nothink", '<function=add><parameter name="a">1</parameter></function>'),
        ("qwen3_5_nothink", "<function=add><parameter=a>1</parameter><parameter=b\n2</parameter></function>"),
        ("qwen3_5_nothink", 2 * "<function=add><parameter=a>1</parameter></function>"),
    ],
)
def test_arguments_that_cannot_be_read_are_never_dropped_in_silence(name, body):
    calls = chat.play(TASK, [f"<tool_call>{body}</tool_call><|im_end|>"], name).calls
    assert [call.error for call in calls] == ["malformed"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink", "llama3_1", "smollm2"])
def test_a_value_keeps_its_whitespace(name):
    assert chat.play(TASK, [Call("echo", {"text": "\n    x = 1\n"})], name).calls[0].result == "\n    x = 1\n"


@pytest.mark.parametrize("text", ["<|im_end|>", "<think>", "</parameter>", "</tool_call>"])
def test_a_script_cannot_copy_a_marker_into_a_call(text):
    with pytest.raises(TextEnvError, match="cannot be written"):
        chat.play(TASK, [Call("echo", {"text": f"a{text}b"})], "qwen3_5_nothink")


def test_only_an_end_token_finishes_a_turn_and_the_templates_own_follows_another():
    assert chat.play(TASK, ["So <|im_start|>"], "qwen2_5").answer is None
    turn = written("qwen2_5", ADD).replace("<|im_end|>", "<|endoftext|>")
    assert "<|endoftext|><|im_end|>\n<|im_start|>user" in chat.play(TASK, [turn], "qwen2_5").histories[0].text


def test_a_prompt_does_not_change_with_the_date():
    assert "Today Date: 26 Jul 2024" in chat.play(TASK, [], "llama3_2").histories[0].text


PIECES = st.sampled_from(
    [
        *chat.QWEN_TAGS,
        *["<|im_end|>", "<|eot_id|>", "<function=add>", "</function>", "<parameter=a>", "</parameter>"],
        *['{"name": ', '"add"', ', "arguments": ', ', "parameters": ', "{", "}", "[", "]", "null", "1", "\n"],
        *[
            '{"name": "add", "arguments": ',
            '{"name": "add", "parameters": ',
            "1e999",
            '"\\ud800"',
            "TOOL_CALL:",
        ],
    ]
)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "llama3_1", "smollm2"])
@settings(max_examples=40)
@given(turns=st.lists(st.lists(PIECES, min_size=1, max_size=8).map("".join), max_size=6))
def test_no_turn_is_a_crash(name, turns):
    class Patient(Desk):
        def after_turn(self, turn):
            return "Go on."

    wrapped = [form.format(turn) for turn in turns for form in ("{}", "<tool_call>{}</tool_call>")]
    episode = chat.play(Task(simulation=Patient), wrapped, name, max_turns=20)
    assert len(episode.turns) == len(wrapped) + 1


@pytest.mark.parametrize("name", [*TAGGED, "smollm2"])
def test_a_call_inside_a_thinking_block_is_not_run(name):
    dialect = Chat(chat.tokenizer(name), Thinking(), {})
    call = written(name, ADD).rpartition("</think>")[2].removesuffix("<|im_end|>")
    start = "" if dialect.opens_thinking else "<think>\n"
    closed = chat.play(TASK, [f"{start}{call}\n</think>\nNo need.<|im_end|>"], name)
    assert (closed.calls, closed.answer, closed.turns[0].thought) == ([], "No need.", call.strip())
    unclosed = chat.play(TASK, [f"{start}{call}<|im_end|>"], name)
    assert (unclosed.calls, unclosed.answer, unclosed.end) == ([], None, "eos")


@pytest.mark.parametrize("name", [*chat.NATIVE, "smollm2"])
def test_control_strings_in_a_question_or_a_result_stay_text(name):
    tokenizer = chat.tokenizer(name)
    controls = set(tokenizer.get_added_vocab().values())

    def control_ids(text):
        class Loud(Desk):
            question = text

            def add(self, a: int, b: int = 0):
                return text

        episode = chat.play(Task(simulation=Loud), [ADD], name)
        assert episode.histories[0].text.count(text) == 2
        assert (len(episode.calls), episode.answer) == (1, "Done.")
        return [token for token in episode.histories[0].token_ids if token in controls]

    assert control_ids("".join(tokenizer.get_added_vocab())) == control_ids("Quiet.")


def test_calls_after_a_wipe_are_not_run_and_the_new_context_is_whole():
    episode = chat.play(TASK, [[ADD, Call("wipe"), ADD], ADD], "qwen2_5")
    assert [call.error for call in episode.calls] == [None, None, "not_run", None]
    first, second = (history.segments[0].text for history in episode.histories)
    assert second == first.replace(Desk.question, "Again.")


def test_a_template_that_a_fine_tune_has_touched_keeps_its_native_calls():
    tokenizer = copy.copy(chat.tokenizer("qwen2_5"))
    tokenizer.chat_template = tokenizer.chat_template.replace("Alibaba Cloud", "a fine-tune")
    assert "<tool_call>" in Chat(tokenizer, Thinking(), {}).write(ParsedTurn([ADD]), TOOLS)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("plain", {}, "needs a chat template"),
        ("glm4moe", {}, "cannot be read"),  # This tokenizer lacks the tokens that end its turns.
        ("qwen3", {"chat_template_kwargs": {"enable_thinkng": False}}, "Did you mean 'enable_thinking'"),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": "no"}}, "must be true or false"),
        ("qwen3", {"dialect": "request_call", "chat_template_kwargs": {"a": 1}}, "use no chat template"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, settings, message):
    with pytest.raises(TextEnvError, match=message):
        chat.play(TASK, [], name, **settings)
