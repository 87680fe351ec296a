import pytest

import text_env
from tests import programs
from tests.scripts import call, play
from text_env import masking
from text_env.config.secrets import remember_secrets, without_secrets
from text_env.rollout.execution.results import keyless
from text_env.tasks.data.chats.conversations import Conversation

KEY = "9f8e7d6c+5b4a/3210"


@pytest.fixture(autouse=True)
def no_remembered_options(monkeypatch):
    monkeypatch.setattr(masking, "_options", set())


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("db", "postgres://ann:p@ss/word@host/db", "postgres://ann:[hidden]@host/db"),
        ("cache", "redis://:hunter2@host", "redis://:[hidden]@host"),
        ("repo", "https://0123456789abcdefgh@host/x", "https://[hidden]@host/x"),
        (
            "url",
            "https://host/v1?city=Oslo&api_key=abc&x=1",
            "https://host/v1?city=Oslo&api_key=[hidden]&x=1",
        ),
        ("dsn", "host=db user=ann password=hunter2", "host=db user=ann password=[hidden]"),
        ("header", "Bearer abcdefgh123", "Bearer [hidden]"),
        ("anything", "sk-proj-abcdefgh1234", "[hidden]"),
        ("db_password", 123456, "[hidden]"),
        ("API-Key", "abc", "[hidden]"),
        ("token", "a1b2c3d4e5f6g7", "[hidden]"),
        ("token", "onlyLettersInThis", "[hidden]"),
        ("secret", "horse-battery", "[hidden]"),
        ("admin_pass", "hunter2", "[hidden]"),
        ("slack_token", "swordfish", "[hidden]"),
        ("license_key", "ABC-DEF", "[hidden]"),
        ("weather_key", "onlyLettersInThis", "[hidden]"),
        ("api_key_prod", "a1b2c3d4e5f6g7", "[hidden]"),
        ("password2", "x", "[hidden]"),
        ("secrets", {"db": "hunter2"}, {"db": "[hidden]"}),
        ("judge_key_variable", "hf_abc123", "[hidden]"),
        ("dbPassword", "x", "[hidden]"),
        ("PGPASSWORD", "x", "[hidden]"),
        ("accessToken", "x", "[hidden]"),
        ("api_keys", ["x", "y"], ["[hidden]", "[hidden]"]),
        ("credentials", {"ann": "x"}, {"ann": "[hidden]"}),
        ("headers", '{"api_key": "x", "a": "b"}', '{"api_key": "[hidden]", "a": "b"}'),
        ("variables", "DB_PASSWORD=x A=b", "DB_PASSWORD=[hidden] A=b"),
        ("service", {"hosts": [{"password": "x"}]}, {"hosts": [{"password": "[hidden]"}]}),
    ],
)
def test_a_secret_is_hidden(name, value, shown):
    assert without_secrets({name: value}) == {name: shown} == without_secrets({name: shown})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 64),
        ("sort_key", "created_at"),
        ("eos_token", "<|im_end|>"),
        ("eos_token", "END_OF_TURN"),
        ("pad_token", "[PAD]"),
        ("label_key", "gold_label_v2"),
        ("sort_key", "createdAtTimestamp"),
        ("first_pass", "outline"),
        ("cost_per_token", "0.00001"),
        ("token_file", "/run/Token2024"),
        ("tokenizer", "Qwen/Qwen3-4B-Base"),
        ("secret", "blue"),
        ("secret", 42),
        ("answer_key", "data/answers_v2.csv"),
        ("judge_key_variable", "OPENAI_API_KEY"),
        ("endpoint", "http://localhost:8000/v1"),
        ("page", "http://localhost:8000/users/ann@example.org"),
        ("model_name_or_path", "/data/task-sk-learning-model"),
        ("wording", {"instructions": "Log in with password=guest."}),
        ("use_password", True),
    ],
)
def test_an_ordinary_setting_is_kept(name, value):
    assert without_secrets({name: value}) == {name: value}


@pytest.mark.parametrize("form", [KEY, "9f8e7d6c%2B5b4a%2F3210", "9f8e7d6c%2B5b4a/3210"])
@pytest.mark.parametrize("variable", ["WEATHER_API_KEY", "MAPS_KEY", "BOT_TOKEN", "DB_PASS"])
def test_a_secret_variable_is_masked_wherever_it_turns_up(monkeypatch, variable, form):
    monkeypatch.setenv(variable, KEY)
    text, shown = f"No route to /v1/{form}/Oslo", "No route to /v1/[hidden]/Oslo"
    assert without_secrets(text) == masking.without_keys(text) == str(text_env.TextEnvError(text)) == shown
    assert without_secrets({"task_args": {"route": text}}) == {"task_args": {"route": shown}}


def test_the_password_in_a_variables_address_is_masked_on_its_own(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://ann:tr0ub%40dor@db/shop")
    assert without_secrets("ann cannot log in with tr0ub@dor") == "ann cannot log in with [hidden]"


def test_ordinary_variables_are_not_masked(monkeypatch, tmp_path):
    values = {
        "PWD": str(tmp_path),
        "EOS_TOKEN": "<|im_end|>",
        "SORT_KEY": "created_at",
        "MY_API_KEY": "EMPTY",
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    assert without_secrets(text := " ".join(values.values())) == text


def test_a_weak_password_changes_no_setting_and_no_result(monkeypatch, tmp_path):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("OTHER_PASSWORD", tmp_path.name)
    settings = {"task": "postgres", "model_name_or_path": str(tmp_path)}
    assert without_secrets(settings) == settings
    assert masking.without_keys("postgres is up") == "postgres is up"
    assert without_secrets("postgres is wrong for postgresql") == "[hidden] is wrong for postgresql"


def test_a_result_may_show_a_tasks_own_secret_but_not_its_key_for_a_service():
    remember_secrets({"secret": "flag-in-the-attic", "service": {"api_key": KEY}, "city": "Trondheim"})
    text = f"flag-in-the-attic {KEY} Trondheim password=guest"
    assert masking.without_keys(text) == "flag-in-the-attic [hidden] Trondheim password=guest"
    assert without_secrets(text) == "[hidden] [hidden] Trondheim password=[hidden]"


@pytest.mark.parametrize("name", ["token", "db_password", "client_secret", "secret_key", "password"])
def test_an_option_reaches_no_opening_no_result_and_no_new_context(name):
    remember_secrets({name: "Madeup2024x9"})
    text = "No route to postgres://app:Madeup2024x9@db"

    class Shop(text_env.Simulation):
        def start(self, seed):
            return text

        @text_env.tool
        def look(self):
            return text_env.Outcome(text, new_context=text)

    episode = play(text_env.Task(simulation=Shop), call("look"))
    assert [*episode.openings, episode.calls[0].result] == ["No route to postgres://app:[hidden]@db"] * 3
    assert not any("Madeup" in history.text for history in episode.histories)
    assert "Madeup" not in str(keyless(Conversation([programs.user(text)])).messages)
    assert ("Madeup" in masking.without_keys("It is Madeup2024x9.")) == (name == "password")


def test_a_key_in_a_programs_messages_is_masked_and_the_context_goes_on(monkeypatch):
    monkeypatch.setenv("WEATHER_API_KEY", KEY)

    def program(row, llm):
        return programs.converse(llm, f"Use {KEY}.", programs.DOUBLE, lambda number: f"{KEY} says 8")[1]

    (episode,) = programs.play(program)
    (history,) = episode.histories
    assert (episode.openings, episode.calls[0].result) == (["Use [hidden]."], "[hidden] says 8")
    assert KEY not in history.text


def test_an_option_reaches_no_note_no_reason_and_no_error(tmp_path):
    class Shop(text_env.Simulation):
        def __init__(self, token: str = "", fails: bool = False):
            self._refusal, self._fails = f"{token} was refused", fails

        def start(self, seed):
            if self._fails:
                raise RuntimeError(self._refusal)
            return "Hello."

        def finish(self, episode):
            episode.notes["audit"] = self._refusal
            return text_env.Unscored(self._refusal) if episode.problem.seed % 2 else 0

    def idle(opening):
        return ""
        yield

    task = text_env.Task(simulation=Shop, policies={"idle": idle})
    text_env.evaluate(task, policy="idle", episodes=8, task_args={"token": KEY}, output_dir=tmp_path)
    episodes = list(text_env.Run.open(tmp_path).episodes("eval"))
    assert {episode.notes["audit"] for episode in episodes} == {"[hidden] was refused"}
    assert {episode.unscored for episode in episodes} == {None, "[hidden] was refused"}
    with pytest.raises(text_env.TextEnvError, match=r"\[hidden\] was refused"):
        text_env.evaluate(task, policy="idle", episodes=1, task_args={"token": KEY, "fails": True})
