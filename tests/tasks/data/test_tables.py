import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from pyarrow import parquet

from tests.scripts import questions_of
from text_env import Task, TextEnvError, read_table

pytestmark = pytest.mark.usefixtures("in_tmp")
NAMES = ["question", "answer"]
# Every example overwrites its file, so they can share a folder.
shared_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
cells = st.text("ab07 ,;|\t\n\"'\\é\u2028", min_size=1, max_size=8).map(str.strip).filter(bool)
tables = st.lists(st.fixed_dictionaries(dict.fromkeys(NAMES, cells)), min_size=1, max_size=4)


def rows_in(path):
    return [dict(row) for row in read_table(path, NAMES)]


def shard(name, *questions):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table({"question": questions, "answer": questions}), name)


@shared_folder
@given(
    st.lists(st.tuples(tables, st.permutations(NAMES)), min_size=1, max_size=3),
    st.sampled_from([",", ";", "|", "jsonl"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_joined_files_give_back_the_rows_that_were_written(parts, form, quoting, newline, encoding, zipped):
    content = b""
    for rows, names in parts:
        text = io.StringIO()
        if form == "jsonl":
            text.writelines(json.dumps(row, ensure_ascii=False) + newline for row in rows)
        else:
            writer = csv.DictWriter(text, names, delimiter=form, quoting=quoting, lineterminator=newline)
            writer.writeheader()
            writer.writerows(rows)
        content += (gzip.compress if zipped else bytes)(text.getvalue().encode(encoding))
    path = Path(("a.jsonl" if form == "jsonl" else "a.csv") + ".gz" * zipped)
    path.write_bytes(content)
    assert rows_in(path) == [row for rows, _ in parts for row in rows]


@shared_folder
@given(
    st.sampled_from(["a.csv", "a.tsv", "a.json", "a.jsonl", "a.csv.gz", "a.parquet"]),
    st.lists(st.sampled_from([*'\n\r\t,;"[]{}:\0\ufeff1', *NAMES, "question,answer\n", '{"question":'])),
)
def test_any_file_gives_rows_or_an_error_that_names_it(name, pieces):
    Path(name).write_bytes("".join(pieces).encode())
    try:
        places = [row.place for row in read_table(name, NAMES)]
    except TextEnvError as error:
        places = [str(error)]
    assert all(place.startswith(name) for place in places)


def test_a_joined_file_may_add_a_column():
    Path("a.csv").write_text("question,answer\nanswer,1\nlevel,answer,question\nhard,2,B\n")
    assert rows_in("a.csv") == [
        {"question": "answer", "answer": "1"},
        {"level": "hard", "answer": "2", "question": "B"},
    ]


def test_a_cut_gzip_file_is_refused():
    Path("a.csv.gz").write_bytes(gzip.compress(b"question,answer\nA,1\n")[:-6])
    with pytest.raises(TextEnvError, match="not a whole gzip file"):
        rows_in("a.csv.gz")


@pytest.mark.parametrize("path", ["set[1]", "~/set[1]", "set*/train-*.parquet", "~/**/*.parquet"])
def test_shards_are_read_in_the_order_of_their_names(path, in_tmp, monkeypatch):
    monkeypatch.setenv("HOME", str(in_tmp))
    shard("set[1]/train-00001.parquet", "C")
    shard("set[1]/train-00000.parquet", "A", "B")
    for name in "_SUCCESS", "._train-00000.parquet", "README.md":
        Path("set[1]", name).write_text("?")
    assert [row["question"] for row in rows_in(path)] == questions_of(Task(data=path)) == list("ABC")


@pytest.mark.parametrize(
    ("files", "path", "cause"),
    [
        (["a/train-0.parquet", "a/test-0.parquet"], "a", "several splits: test, train"),
        (["a/main/0.parquet", "a/socratic/0.parquet"], "a", "subfolders"),
        (["a/0.arrow"], "a", "no .parquet files"),
        ([], "a/*.parquet", "No file matches"),
        ([], "~nobody-at-all.csv", "Cannot read"),
    ],
)
def test_a_path_that_names_no_one_data_set_is_refused(files, path, cause):
    for name in files:
        shard(name, "A", "B")
    with pytest.raises(TextEnvError, match=cause):
        Task(data=path)


def test_values_of_arrows_json_type_are_decoded_at_any_depth():
    json_type = datasets.Json()
    features = {"any": json_type, "calls": [{"name": datasets.Value("string"), "arguments": json_type}]}
    rows = [
        {"question": "A", "any": {"city": "Oslo"}, "calls": [{"name": "{}", "arguments": {"a": [1]}}]},
        {"question": "B", "any": "text", "calls": []},
        {"question": "C", "any": None, "calls": None},
    ]
    dataset = datasets.Dataset.from_list(
        rows, datasets.Features(features | {"question": datasets.Value("string")})
    )
    dataset.to_parquet("a.parquet")
    for data in dataset, "a.parquet":
        assert list(map(dict, Task(data=data, reward=lambda episode, row: 0).questions.rows)) == rows


def test_a_stray_quote_merges_no_rows_in_a_wider_part_of_a_joined_tsv():
    Path("a.tsv").write_text('question\tanswer\nA\t1\nquestion\tanswer\tlevel\n"B\t2\tx\nC"\t3\ty\n')
    assert [row["question"] for row in rows_in("a.tsv")] == ["A", '"B', 'C"']
