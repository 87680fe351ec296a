import pytest

from tests.visualize import filter_cases
from text_env import TextEnvError
from text_env_visualize.listing import Reader, format_score
from text_env_visualize.query import Filter


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return filter_cases.run_in(tmp_path_factory.mktemp("filter"))


def numbers(run, query):
    return [entry.number for entry in Filter(query).entries(Reader(run), run.names)]


@pytest.mark.parametrize(("query", "expected"), filter_cases.MATCHES.items())
def test_a_query_matches_its_episodes(run, query, expected):
    assert numbers(run, query) == expected


@pytest.mark.parametrize(("query", "message"), filter_cases.ERRORS.items())
def test_a_query_that_could_mislead_is_refused(query, message):
    with pytest.raises(TextEnvError, match=message):
        Filter(query)


def test_every_word_that_a_list_or_a_transcript_shows_finds_its_episode(run):
    for entry in run.entries("step-000001"):
        words = {
            word for block in Reader(run).blocks(entry) for word in block.text.split() if "'" not in word
        }
        queries = [f"'{word}'" for word in words] + [f"reward={format_score(entry)}"] * bool(entry.score)
        assert [query for query in queries if entry.number not in numbers(run, query)] == []


@pytest.mark.long
def test_the_report_agrees_on_every_query(page_of, run):
    page = page_of(run)
    for query, expected in filter_cases.MATCHES.items():
        page.fill("#query", query)
        assert list(map(int, page.locator("tbody td:nth-child(2)").all_text_contents())) == expected, query
        assert str(Filter(query)) in page.text_content("#count")
    for query, message in filter_cases.ERRORS.items():
        page.fill("#query", query)
        assert message in page.text_content("#count")
