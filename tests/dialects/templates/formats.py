"""Every format of tool calls, behind one way to write a turn and to read it back."""

import json
from functools import cache

from tests import chat
from text_env.dialects.chat import Chat
from text_env.dialects.dialect import ParsedTurn
from text_env.dialects.line import Line, LineCalls
from text_env.dialects.request_call import RequestCall
from text_env.dialects.served import Served
from text_env.dialects.templates.native import schema_of
from text_env.dialects.thinking import Thinking
from text_env.endpoints.replies import Reply, ServedCall

TEMPLATES = {"json": "qwen2_5", "xml": "qwen3_5_nothink", "bare_json": "llama3_1"}
FORMATS = ["request_call", "line", *TEMPLATES, "served"]


@cache
def dialect_of(form):
    if form in TEMPLATES:
        return Chat(chat.tokenizer(TEMPLATES[form]), Thinking(), {})
    thinking = Thinking()
    return {
        "request_call": RequestCall(thinking=thinking),
        "line": Line(thinking=thinking),
        "served": Served(True, thinking),
    }[form]


def served_reply(text, *calls):
    """Each call is a name, and its arguments as text."""
    return Reply(text=text, thought="", calls=[ServedCall("id", *call) for call in calls], cut_off=False)


def read_back(form, calls, tools):
    dialect = dialect_of(form)
    if form == "served":
        names = dict(
            zip(tools, (schema["function"]["name"] for schema in dialect.schemas(tools)), strict=True)
        )
        reply = served_reply("", *((names[call.name], json.dumps(call.arguments)) for call in calls))
        return dialect.parse_reply(reply, tools)[1].calls
    return dialect.read(dialect.write(ParsedTurn(calls), tools), tools).calls


def tools_text(tool):
    """Return each of the ways in which a prompt describes a tool."""
    tools = {tool.name: tool}
    return LineCalls().manual(tools), RequestCall().outline(tools, None), json.dumps(schema_of(tool))
