"""The orchestrator's tools. Each validates its arguments, acts on the team, and describes the result."""

import json

from text_env import BadArguments, Episode, Outcome, Simulation, Turn, tool

from . import scoring
from .jobs import draw_job, job_text
from .sector import Sector, Specialist
from .team import Team

INSTRUCTIONS = """\
You lead a team of specialists. Get every need of the job met, each by the one specialist whose field it \
is. A need marked (after N) can start only once need N is done. Retry work that fails, mediate results \
that conflict, and then finish the job. Asking the wrong specialist costs, and so does time; calls in one \
turn overlap."""


class Delegation(Simulation):
    """One episode of the task, in which the model gets a single job done."""

    def __init__(self, sector: Sector, has_characters: bool = False) -> None:
        self.sector, self._has_characters = sector, has_characters

    def start(self, seed: int, level: str = "atomic", text: str | None = None) -> str:
        self.team = Team(draw_job(self.sector, seed, level), seed)
        return text or job_text(self.sector, self.team.job)

    @tool
    def list_specialists(self) -> str:
        """Each specialist's id, role and field."""
        specialists = self.sector.specialists.values()
        return "\n".join(
            f"{member.id} ({member.role}): {' '.join(member.description.split())}" for member in specialists
        )

    @tool
    def delegate(self, need: int, specialist: str) -> str:
        """Give a need, by its number, to a specialist, by id."""
        if specialist not in self.sector.specialists:
            raise BadArguments(f"there is no specialist '{specialist}'; list_specialists gives the ids")
        return self._work(self.sector.specialists[specialist], self._checked(need), retry=False)

    @tool
    def retry(self, need: int) -> str:
        """Have the same specialist try a need again, in half the time."""
        if self._checked(need) not in self.team.last_specialist:
            raise BadArguments(f"need {need} has not been delegated")
        return self._work(self.team.last_specialist[need], need, retry=True)

    @tool
    def mediate(self, need: int, other: int) -> str:
        """Settle a conflict between the results of two needs."""
        settled = self.team.mediate(self._checked(need), self._checked(other))
        return "Settled." if settled else "They have no open conflict from an earlier turn."

    @tool
    def finish_job(self) -> Outcome:
        """Hand in the work."""
        return Outcome("Handed in.", done=True)

    def after_turn(self, turn: Turn) -> None:
        self.team.end_turn()

    def finish(self, episode: Episode) -> dict[str, float]:
        self.team.end_turn()
        return scoring.score(self.team)

    def _checked(self, need: int) -> int:
        if need not in self.team.job.needs:
            raise BadArguments(f"the needs are numbered from 1 to {len(self.team.job.needs)}")
        return need

    def _work(self, specialist: Specialist, need: int, retry: bool) -> str:
        if need in self.team.met:
            return "That need is met already."
        result = self.team.work(specialist, need, retry)
        others = [sum(pair) - need for pair in self.team.open_conflicts if need in pair]
        report = self._report(specialist, need) if result == "done" and self._has_characters else ""
        return {
            "done": f"Done.{report}" + "".join(f" It conflicts with need {other}." for other in others),
            "failed": "Failed.",
            "timed_out": "Timed out.",
            "busy": "They are at work on it in this turn.",
            "unfit": "That is not their field.",
            "blocked": f"They need the result of need {self.team.job.needs[need].after} first.",
        }[result]

    def _report(self, specialist: Specialist, need: int) -> str:
        """Have a model write the specialist's report. The rules have decided the outcome already."""
        role = f"You are a {specialist.role}. {specialist.description}"
        work = f"{job_text(self.sector, self.team.job)}\n\nDo need {need}, and report in two sentences."
        messages = [{"role": "system", "content": role}, {"role": "user", "content": work}]
        return f" Their report: {json.dumps(self.ask('specialist', messages), ensure_ascii=False)}"
