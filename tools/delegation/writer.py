"""Problems worded by a language model at an endpoint."""

import json
import re
from collections.abc import Sequence
from typing import Any

from text_env import Endpoint, Problem, TextEnvError

from .jobs import Job, draw_job, names_of, text_of
from .sector import Sector

_ASK = """\
You write work requests. The user's message is JSON: a sector, and a list of jobs, each with its size and \
its needs. For each job write a `brief`, one sentence on a concrete situation, and reword each need as \
one concrete sentence that fits that situation and calls for the same skill. Keep their number and order. \
Use none of the words in `avoid`, and say nothing of who should do the work or in what order. Reply with \
JSON alone: {"jobs": [{"brief": "...", "needs": ["..."]}]}"""
_LONGEST = 400  # characters of a sentence


def write(sector: Sector, endpoint: Endpoint, problems: Sequence[Problem]) -> list[str | None]:
    jobs = [draw_job(sector, problem.seed, str(problem.level)) for problem in problems]
    request = {
        "sector": f"{sector.name}. {sector.description}",
        "avoid": [name for own in sector.specialists.values() for name in (own.id, own.role)],
        "jobs": [
            {"size": sector.wording[job.level], "needs": [n.wording for n in job.needs.values()]}
            for job in jobs
        ],
    }
    messages = [{"role": "system", "content": _ASK}, {"role": "user", "content": json.dumps(request)}]
    tokens = 1024 + 80 * sum(len(job.needs) + 1 for job in jobs)
    reply = endpoint.chat(
        messages, response_format={"type": "json_object"}, max_completion_tokens=tokens
    ).text
    try:
        written = json.loads(reply[reply.index("{") : reply.rindex("}") + 1])["jobs"]
        return [_text(sector, job, own) for job, own in zip(jobs, written, strict=True)]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise TextEnvError(f"The reply does not list {len(jobs)} jobs in JSON: {reply!r:.200}") from None


def _text(sector: Sector, job: Job, written: Any) -> str | None:
    """None unless it has a sentence for each need, and gives away no specialist."""
    if not isinstance(written, dict) or not isinstance(needs := written.get("needs"), list):
        return None
    sentences = [
        " ".join(own.split()) if isinstance(own, str) else "" for own in (written.get("brief"), *needs)
    ]
    names = names_of(*sector.specialists.values())
    if len(needs) != len(job.needs) or any(
        not 0 < len(own) <= _LONGEST or names.search(own) or re.search(r"\(after \d", own)
        for own in sentences
    ):
        return None
    return text_of(sector, job, sentences[0], sentences[1:])
