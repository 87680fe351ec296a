"""The `sorting` task.

Nothing says where a parcel belongs, so the model must look, and learn it from rewards.
"""

import random
from itertools import product
from typing import Any, Literal, NamedTuple

from text_env import Call, Outcome, Simulation, Task, WorstCase, tool

from ..extras import require

Bin = Literal["A", "B", "C"]
_BINS: dict[str, Bin] = {"red": "B", "green": "C", "blue": "A"}
_CORNERS = {"triangle": 3, "square": 4, "circle": 64}
_SIDE, _PLACES, _RADIUS = 128, (40, 64, 88), 32
_PARCELS = 4
_DEFAULTS = {
    "history": 0,
    "max_steps": 12,
    "eval_episodes": 64,
    "turn_gamma": 0.5,
    "max_turns": _PARCELS,
    "max_new_tokens": 48,
    "tool_timeout": None,
}


class Parcel(NamedTuple):
    colour: str
    shape: str
    x: int
    y: int

    def picture(self) -> Any:
        image = require("PIL.Image", "pillow").new("RGB", (_SIDE, _SIDE), "white")
        pen = require("PIL.ImageDraw", "pillow").Draw(image)
        pen.regular_polygon((self.x, self.y, _RADIUS), _CORNERS[self.shape], fill=self.colour)
        return image


_KINDS = [Parcel(*features) for features in product(_BINS, _CORNERS, _PLACES, _PLACES)]


def parcels(seed: int | str) -> list[Parcel]:
    return random.Random(seed).choices(_KINDS, k=_PARCELS)


def task(shuffled: bool = False) -> Task:
    """Sort parcels by their pictures. With `shuffled`, the pictures are another problem's, as a control."""

    class Line(Simulation):
        def start(self, seed: int) -> Any:
            self._waiting, self._shown = parcels(seed), parcels(f"other {seed}" if shuffled else seed)
            return self._view()

        @tool
        def put(self, bin: Bin) -> Outcome:
            """Put the parcel in a bin."""
            reward = float(bin == _BINS[self._waiting.pop().colour]) / _PARCELS
            return Outcome(self._view() if self._waiting else "Done.", not self._waiting, reward)

        def legal_calls(self) -> list[Call]:
            return [Call("put", {"bin": name}) for name in sorted(_BINS.values())]

        @classmethod
        def worst_case(cls) -> WorstCase:
            return WorstCase()

        def _view(self) -> list[Any]:
            return [self._shown.pop().picture(), "Where does this parcel belong?"]

    return Task(simulation=Line, identity=parcels, instructions="Sort the parcels.", defaults=_DEFAULTS)
