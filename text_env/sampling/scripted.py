"""A scripted policy behind the sampler's interface, so that baselines and tests use the real loop."""

from collections.abc import Generator, Sequence
from weakref import WeakKeyDictionary

from ..codec import Codec
from ..dialects.request_call import RequestCall
from ..episode import Call
from ..errors import TextEnvError, users_code
from ..history import Segment
from ..tasks.play import Play
from ..tasks.task import ScriptedPolicy
from .sampler import Sampler


class ScriptedSampler(Sampler):
    """A yielded `Call` is written in the dialect; a yielded string is the turn as it stands."""

    def __init__(self, policy: ScriptedPolicy) -> None:
        self._policy = policy
        self._scripts: WeakKeyDictionary[Play, Generator[Call | str, str, str | None]] = WeakKeyDictionary()

    def sample(
        self, plays: Sequence[Play], dialect: RequestCall, codec: Codec, max_length: int | None
    ) -> list[Segment]:
        with users_code("The scripted policy"):
            return [codec.segment("model", self._write(play, dialect)) for play in plays]

    def _write(self, play: Play, dialect: RequestCall) -> str:
        try:
            if play not in self._scripts:
                self._scripts[play] = self._policy(play.opening)
                if not isinstance(self._scripts[play], Generator):
                    raise TextEnvError("A scripted policy must be a generator: it yields its calls.")
                move = next(self._scripts[play])
            else:
                # As for a model, a wipe replaces the result with the new context's text.
                wiped = play.history.segments[-1].source == "prompt"
                move = self._scripts[play].send(
                    play.opening if wiped else play.episode.calls[-1].result or ""
                )
        except StopIteration as stop:
            return dialect.write_answer("" if stop.value is None else str(stop.value))
        return move if isinstance(move, str) else dialect.write_call(move, play.tools.get(move.name))
