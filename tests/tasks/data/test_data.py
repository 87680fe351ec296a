import json
from itertools import islice
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from tests.scripts import play, play_problems, scripted
from text_env import Task, TextEnvError, read_table
from text_env.cli.main import main
from text_env.records.episode import Episode, Problem
from text_env.rollout.players.player import Stop
from text_env.tasks.rewards.answers import BUILTIN_REWARDS

pytestmark = pytest.mark.usefixtures("in_tmp")
PAIRS = [
    ("Which agent?", "007"),
    ("Which code; Namibia's?", "NA"),
    ('Say "é", twice\nplease', "1.50"),
    ("True?", "null"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = """question,answer
Which agent?,007
"Which code; Namibia's?",NA
"Say ""é"", twice
please",1.50
True?,null
"""
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi.<|im_end|>"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Who?"},
]


def problems(task):
    return {
        split: [(p.seed, *map(task.questions.row(p).get, ROWS[0])) for p in islice(task.problems(split), 4)]
        for split in ("train", "test")
    }


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace(",", ";").replace('""; t', '"", t')),
        ("a.csv", "sep=;\n" + CSV.replace(",", ";").replace('""; t', '"", t')),
        ("a.tsv", CSV.replace(",", "\t").replace('""\t t', '"", t')),
        (
            "a.csv",
            "Question,\nExported on Monday, by me\n,\n"
            + CSV.replace("question,answer", " Question , ANSWER,"),
        ),
        ("a.csv", CSV.replace("007\n", "007 ,\n\n,,\nquestion,answer\n").rstrip()),
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace('"answer', '"Answer')),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", LINES),
    ],
)
def test_a_file_as_people_save_it_gives_the_problems_of_the_clean_rows(name, content):
    assert problems(Task(data=saved(name, content))) == problems(Task(data=ROWS))


def test_a_dataset_and_its_parquet_file_give_them_too():
    data = Dataset.from_list(ROWS[::-1]).select([3, 2, 1, 0])
    data.to_parquet("a.parquet")
    assert problems(Task(data=data)) == problems(Task(data=Path("a.parquet"))) == problems(Task(data=ROWS))
    with pytest.raises(TextEnvError, match=r"as in data\['train'\]"):
        Task(data=DatasetDict(train=data))


def test_columns_may_have_other_names_and_a_reward_sees_them_all():
    saved("a.csv", "Prompt,Gold label,Points\nOne?,a,3\nTwo?,b,5\n")

    def reward(episode, row):
        return int(row["points"]) * (episode.answer == row["answer"])

    task = Task(data="a.csv", columns={"question": "prompt", "answer": "gold_label"}, reward=reward)
    assert play(task, "a<submit>").score == 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV + "One, two?,3\n", "a.csv, line 7 has more cells than the header's 2"),
        ("a.csv", CSV + "\nNo answer?\n", "a.csv, line 8 has an empty 'answer'"),
        ("a.csv", CSV + '"Unclosed?,3\nNext?,4\n', "a.csv, line 7 has a quote"),
        (
            "a.csv",
            "question,result\nOne?,1\n",
            "line 2 has no 'answer'. Its keys are: question, result.*columns=",
        ),
        ("a.csv", "query,result\nOne?,1\n", "no header row that names question.*query,result"),
        ("a.csv", "question,answer,Answer\n", "two columns named 'Answer'"),
        ("a.csv", "", "It is empty"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.jsonl", LINES + "{", "a.jsonl, line 5 is not one JSON object"),
        ("a.jsonl", LINES + '{"question": "Q", "answer": ["a"]}', "line 5: the answer.*aliases"),
        ("a.json", json.dumps([*ROWS, "text"]), "a.json, item 5 must be an object"),
        ("a.json", '[\n{"question": }]', "a.json, line 2 is not valid JSON"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "", "must be a .csv"),
    ],
)
def test_a_broken_file_names_the_cause_and_the_row(name, content, cause):
    with pytest.raises(TextEnvError, match=cause):
        Task(data=saved(name, content))


@pytest.mark.parametrize("first", ['"Hamlet" is by?', '"Hamlet is by?'])
def test_a_tsv_file_that_quotes_nothing_keeps_its_quotes_and_its_rows(first):
    content = f'question\tanswer\n{first}\tHim\nTwo?\t2\nQuestion\tAnswer\nA nail of 5"\tLong\n'
    rows = read_table(saved("a.tsv", content), ["question"])
    assert [row["question"] for row in rows] == [first, "Two?", 'A nail of 5"']


@pytest.mark.parametrize(
    ("reward", "answers", "cause"),
    [
        ("exact", ["1", 1.5], "spelt in several ways"),
        ("numeric", ["1.234", "2,5"], "1.234 is ambiguous, because the answer 2,5 has a decimal comma"),
    ],
)
def test_answers_whose_spelling_is_unclear_are_refused(reward, answers, cause):
    with pytest.raises(TextEnvError, match=cause):
        Task(data=[{"question": str(answer), "answer": answer} for answer in answers], reward=reward)


def test_a_long_cell_is_read_whole():
    assert (
        len(read_table(saved("a.csv", f"question\n{'x' * 200_000}\n"), ["question"])[0]["question"])
        == 200_000
    )


def test_a_task_file_finds_its_data_from_any_folder(text_model):
    Path("mine").mkdir()
    saved("mine/questions.csv", CSV)
    saved("mine/task.py", "from text_env import Task\ntask = Task(data='questions.csv')")
    flags = "--task mine/task.py --max_steps 1 --batch_size 2 --max_new_tokens 2 --eval_episodes 2"
    assert main(["train", *flags.split(), "--model_name_or_path", text_model]) == 0


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"question": CHAT}, {"messages": json.dumps(CHAT)}])
def test_a_rows_messages_are_the_chats_own_turns(row):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    task = Task(data=[row | {"answer": "Me"}, *ROWS], prompt="Rules.")
    silent = scripted(lambda _: (yield Stop()), tokenizer)
    (context,) = play_problems(task, silent, [Problem("train", 0)], dialect="chat")[0].histories
    messages = [{"role": "system", "content": "Rules.\n\nBe brief."}, *CHAT[1:]]
    assert context.text == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert context.token_ids.count(tokenizer.eos_token_id) == 4


def test_a_last_reply_among_the_messages_is_the_answer_and_is_not_shown():
    task = Task(data=[{"messages": [*CHAT, {"role": "assistant", "content": "Nemo"}]}, *ROWS], prompt="")
    episode = play(task, "Result=Nemo<submit>")
    assert episode.score == 1
    assert episode.histories[0].segments[0].text.endswith("Assistant: Hello.\nUser: Who?")


@pytest.mark.parametrize(
    "messages", ["Hi", [], [{"role": "tool", "content": "1"}], [{"role": "user"}], CHAT[:1]]
)
def test_wrong_messages_are_refused(messages):
    with pytest.raises(TextEnvError, match=r"data\[0\].*messages must"):
        Task(data=[{"messages": messages, "answer": 1}, *ROWS])


@pytest.mark.parametrize(
    ("reward", "row", "right", "wrong"),
    [
        ("exact", {"answer": "007"}, ["007", " 007 "], ["7", "007.", "007 or 008"]),
        (
            "numeric",
            {"answer": "1234.5"},
            ["1,234.50", "$1234.5.", "1.2345e3"],
            ["1234", "1234.5 or 2", "nan", ""],
        ),
        ("numeric", {"answer": "-1,5"}, ["-1.5", "\N{MINUS SIGN}1.50"], ["1.5", "-15", "-1,5"]),
        ("numeric", {"answer": 0.1 + 0.2}, [".3"], ["0.31"]),
        ("numeric", {"answer": 10**20}, [str(10**20)], [str(10**20 + 1), "1e999999999"]),
        ("numeric", {"answer": 3.14, "tolerance": "0.01"}, ["3.15"], ["3.151"]),
        ("numeric", {"answer": 200, "tolerance": "5%"}, ["210"], ["211"]),
        ("aliases", {"answer": "New York|NYC"}, ["new  york.", "NYC"], ["York", "New York|NYC", ""]),
        ("aliases", {"answer": ["A|B", 2]}, ["a|b", "2"], ["A"]),
        ("aliases", {"answer": '["x", 1.50]'}, ["X", "1.50"], ["1.5"]),
    ],
)
def test_a_ready_reward_takes_the_right_answers_only(reward, row, right, wrong):
    scores = [
        BUILTIN_REWARDS[reward](Episode([], answer=f"So result={answer}"), row) for answer in right + wrong
    ]
    assert scores == [1] * len(right) + [0] * len(wrong)
    assert BUILTIN_REWARDS[reward](Episode([], answer=BUILTIN_REWARDS[reward].example(row)), row) == 1


@pytest.mark.parametrize(("answer", "cause"), [("1,234", "thousands or decimals"), ("many", "not a number")])
def test_a_numeric_answer_that_is_unclear_is_refused_at_the_start(answer, cause):
    with pytest.raises(TextEnvError, match=rf"data\[1\].*{cause}"):
        Task(data=[{"question": "A", "answer": 1}, {"question": "B", "answer": answer}], reward="numeric")


def test_a_ready_reward_reads_the_tasks_own_keyword():
    assert play(Task(data=ROWS, answer_keyword="Agent:"), "Agent: 007<submit>").score == 1
