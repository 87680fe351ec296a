import re
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from tests import chat, tiny
from tests.programs import DOUBLE, user
from text_env import Task, export, load_agent, train
from text_env.dialects.templates.native import schema_of

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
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
    if not tools:  # SmolLM2's template would silently leave them out.
        with pytest.raises(TemplateError, match="text-env serve"):
            tokenizer.apply_chat_template(with_system, [DOUBLE])
    card = Path("out/README.md").read_text("utf-8")
    assert all(
        label in card for label in ("Before training: ", "This model: ", "Gain, on the same problems: ")
    )
    snippets = re.findall(r"```python\n(.*?)```", card, re.S)
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet.replace(": ...}", ": double}"), {"double": double})


@pytest.mark.parametrize(
    ("family", "dialect"),
    [("qwen3", "request_call"), ("qwen3", "line"), ("smollm2", "chat"), ("plain", "line")],
)
def test_any_other_prompt_fails_loudly(family, dialect):
    tokenizer, _, schemas = exported(family, [double], dialect=dialect)
    with pytest.raises(TemplateError, match="text-env serve"):
        tokenizer.apply_chat_template([user("Hi.")], schemas)
    assert "text-env serve out" in Path("out/README.md").read_text("utf-8")
