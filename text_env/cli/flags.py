"""Command-line flags, generated from the settings. Values stay text until the settings validate them."""

import argparse
import json
from collections.abc import Collection, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ..config.settings import PlaySettings
from ..config.trl_names import unknown_setting
from ..errors import TextEnvError

_TEXT_THAT_MAY_BE_NONE = "warm_start", "judge_model", "teacher_model", "character_endpoint", "max_time"


class Parser(argparse.ArgumentParser):
    """Reports a mistake as one message, and returns only the flags that were passed.

    Flags added with `add_argument` or `add_common` come first in `--help`, under "Common options".
    """

    def __init__(self, command: str, description: str | None, positional: str = "") -> None:
        super().__init__(
            f"text-env {command}",
            usage=f"%(prog)s {positional} [flags]".replace("  ", " "),
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            add_help=False,
        )
        self._common = self.add_argument_group("Common options")
        self._actions_added: list[argparse.Action] = []
        self.add_argument("-h", "--help", action="help", help="Show this help and exit.")

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self._actions_added.append(action := self._common.add_argument(*names, **options))
        return action

    def add_common(self, kind: type[PlaySettings], *names: str) -> None:
        """Add some settings as common options."""
        for name in names:
            self.add_argument(f"--{name}", **_flag_options(name, kind.flat_fields()[name]))

    def add_groups(self, kind: type[PlaySettings], skip: Collection[str] = ()) -> None:
        """Add every setting that has no flag yet, under the title of its group."""
        added = {action.dest for action in self._actions_added}
        for title, fields in kind.sections().items():
            group = self.add_argument_group(title)
            for name, field in fields.items():
                if name not in added and name not in skip:
                    self._actions_added.append(group.add_argument(f"--{name}", **_flag_options(name, field)))

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        known, extra = self.parse_known_args([_with_underscores(argument) for argument in arguments])
        if extra and extra[0].startswith("-"):
            names = [name for action in self._actions_added for name in action.option_strings]
            raise unknown_setting("flag", extra[0].partition("=")[0], names)
        if extra:
            self.error(f"unexpected argument '{extra[0]}'")
        flags = vars(known)
        for name in flags.keys() & {"task_args", "judge_rubric", "characters", "eval_characters"}:
            flags[name] = dict(_split_pair(name, text) for text in flags[name])
        for name in flags.keys() & {"chat_template_kwargs", "lr_scheduler_kwargs"}:
            flags[name] = _typed_options(name, flags[name])
        return flags

    def error(self, message: str) -> NoReturn:
        raise TextEnvError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _flag_options(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return the arguments of `add_argument` for a setting."""
    hint, types = field.annotation, {field.annotation, *get_args(field.annotation)}
    options: dict[str, Any] = {"metavar": "N" if int in types else "NUMBER" if float in types else "TEXT"}
    if get_origin(hint) is dict:
        options = {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
    elif hint is bool:
        options = {"nargs": "?", "const": True, "metavar": "true|false"}
    elif get_origin(hint) is Literal:
        options["metavar"] = "|".join(get_args(hint))
    elif any(get_origin(kind) is list for kind in types):
        options["nargs"] = "+"
    elif {int, float} & set(get_args(hint)) or name in _TEXT_THAT_MAY_BE_NONE:
        options["type"] = lambda text: None if text.lower() in ("none", "null") else text
    assert isinstance(field.json_schema_extra, dict)
    default = (
        ""
        if field.default in (None, {}) or field.json_schema_extra["fitted"]
        else f" [{str(field.default).lower() if hint is bool else field.default}]"
    )
    placeholder = field.json_schema_extra["placeholder"] or options["metavar"]
    return options | {"metavar": placeholder, "help": f"{field.description}{default}"}


def _with_underscores(argument: str) -> str:
    """Accept `--max-steps` for `--max_steps`, as the scripts of transformers do."""
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if argument.startswith("--") else argument


def _typed_options(flag: str, texts: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs or a JSON object. Values get types, because to a template "false" is true."""
    options: dict[str, Any] = {}
    for text in texts:
        if isinstance(parsed := _parse_value(text), dict):
            options |= parsed
        else:
            key, value = _split_pair(flag, text)
            options[key] = _parse_value(value)
    return options


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _split_pair(flag: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise TextEnvError(f"--{flag} takes KEY=VALUE, but got '{text}'.")
    return key, value
