import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import chat, tiny
from tests.programs import DOUBLE, user
from text_env import Task, TaskMix, export, load_agent, train
from text_env.config.settings import TrainSettings
from text_env.dialects.chat_log import write_prompt
from text_env.dialects.templates.native import schema_of
from text_env.evaluation.stored_splits import task_config
from text_env.inference.exporting.chat_template import TrainedFormat
from text_env.inference.exporting.ollama import modelfile

pytestmark = pytest.mark.usefixtures("in_tmp")
ROWS = [{"question": f"Double {n}.", "answer": 2 * n} for n in (4, 5)]


def double(number: int) -> int:
    """Double it."""
    return 2 * number


def exported(family, tools, **settings):
    """Return the export's tokenizer, and a first episode of the run."""
    task = Task(tools=tools, data=ROWS, instructions='Use "the" tool: {{ é }} %} \\n 🙂')
    model = tiny.save("model", "qwen3", chat.tokenizer(family), max_position_embeddings=1024)
    run = train(task, model=model, max_steps=1, batch_size=1, eval_episodes=2, max_new_tokens=2, **settings)
    export(run, "out")
    episode = next(run.episodes("before"))
    assert (
        load_agent("out", tools).ask(episode.openings[0]).histories[0].segments[0]
        == episode.histories[0].segments[0]
    )
    return AutoTokenizer.from_pretrained("out"), episode, [schema_of(t) for t in task.shared_tools.values()]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "tools", "options"),
    [
        ("qwen3", [double], {"enable_thinking": False}),
        ("llama3_2", [double], {}),
        ("smollm2", [], {}),
    ],
)
def test_the_template_reproduces_the_training_prompt(family, tools, options):
    tokenizer, episode, schemas = exported(family, tools, dialect="chat", chat_template_kwargs=options)
    prompt = tokenizer.apply_chat_template(
        [user(episode.openings[0])], schemas or None, add_generation_prompt=True
    )
    assert prompt["input_ids"] == episode.histories[0].segments[0].token_ids
    with_system = [{"role": "system", "content": "Be kind."}, user("Hi.")]
    assert "Result=42\n\nBe kind." in tokenizer.apply_chat_template(with_system, tokenize=False)
    in_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]} for message in with_system
    ]
    assert tokenizer.apply_chat_template(in_parts) == tokenizer.apply_chat_template(with_system)
    assert "Double it." in tokenizer.apply_chat_template(with_system, [DOUBLE], tokenize=False)
    card = Path("out/README.md").read_text("utf-8")
    assert all(
        label in card for label in ("Before training: ", "This model: ", "Gain, on the same problems: ")
    )
    snippets = re.findall(r"```python\n(.*?)```", card, re.S)
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet.replace(": ...}", ": double}"), {"double": double})


@pytest.mark.parametrize("instructions", [None, "Use the tool."])
@pytest.mark.parametrize(
    ("family", "dialect"),
    [
        *[("qwen3", "request_call"), ("qwen2_5", "line"), ("qwen2_5", "chat"), ("smollm2", "chat")],
        *[("plain", "line"), ("llama3_2", "request_call"), ("gemma", "chat")],
    ],
)
def test_in_every_dialect_a_conversation_is_rendered_as_the_server_writes_it(family, dialect, instructions):
    task, tokenizer = Task(tools=[double], data=ROWS, instructions=instructions), chat.tokenizer(family)
    config = TrainSettings.from_flat({"dialect": dialect}).to_stored() | task_config(task)
    trained = TrainedFormat.of(config, tokenizer, frozenset([tokenizer.eos_token_id]))
    template, tools = trained.template(), task.shared_tools
    assert trained.is_reproduced_by(template)
    assert modelfile(config, trained, [], None).count("{{ .Content }}") == 4
    call = {"id": "c", "type": "function", "function": {"name": "double", "arguments": {"number": 4}}}
    messages = [
        {"role": "system", "content": "Be kind."},
        user("Double 4."),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "8", "tool_call_id": "c", "name": "double"},
    ]
    expected = write_prompt(messages, trained.dialect, trained.codec, task, tools, None).text
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    for offered in [[schema_of(tools["double"])], *([] if trained.lists_tools else [None])]:
        actual = tokenizer.apply_chat_template(messages, offered, **options)
        bos = tokenizer.bos_token or ""
        assert actual.removeprefix(bos) == expected.removeprefix(bos)


def test_each_task_of_a_mix_keeps_its_prompt():
    mix = TaskMix({name: Task(data=ROWS, instructions=f"Be {name}.") for name in ("kind", "brief")})
    config, tokenizer = TrainSettings.from_flat({"dialect": "chat"}).to_stored(), chat.tokenizer("qwen2_5")
    options = {
        "chat_template": TrainedFormat.of(config | task_config(mix), tokenizer, frozenset()).template()
    }
    assert "Be kind." in tokenizer.apply_chat_template([user("Hi.")], tokenize=False, **options)
    assert "Be brief." in tokenizer.apply_chat_template(
        [user("Hi.")], tokenize=False, task_name="brief", **options
    )
