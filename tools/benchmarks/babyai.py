"""The `babyai` task: minigrid's BabyAI levels (Chevalier-Boisvert et al. 2019), described in text."""

import random
import re
from collections import deque
from collections.abc import Generator
from functools import partial
from itertools import count
from typing import Any, Literal, get_args

from text_env import Call, Episode, Outcome, Simulation, Task, TextEnvError, tool

from ..extras import require

Action = Literal["left", "right", "forward", "pickup", "drop", "toggle"]
Place = tuple[int, int]
"""The steps forward and to the right, from the agent."""
INSTRUCTIONS = (
    "You are in a grid world. Complete the mission. `left` and `right` turn you on the spot. "
    "To go to an object, stand next to it and face it."
)
_THING = re.compile(r"^(.+?) (\d+) ahead(?: (\d+) (left|right))?$", re.MULTILINE)
_NOVICE_MISTAKES = 0.75


def task(level: str = "GoToLocal", history: bool = False) -> Task:
    """Follow a mission in a grid world. The score is BabyAI's reward, which is lower for a slow success.

    Args:
        level: One of minigrid's BabyAI levels.
        history: Keep earlier views in the context. By default, the model sees only the current one.
    """
    gymnasium, name = require("gymnasium", "gymnasium"), f"BabyAI-{level}-v0"
    # minigrid prints a line whenever it draws a level again.
    require("minigrid.envs.babyai.core.roomgrid_level", "minigrid").print = lambda *_: None
    if name not in gymnasium.registry:
        raise TextEnvError(f"minigrid has no BabyAI level named {level}. Try GoToLocal or PickupLoc.")

    def new_world(seed: int) -> tuple[Any, Any]:
        world = gymnasium.make(name, disable_env_checker=True).unwrapped
        return world, world.reset(seed=seed)[0]

    class BabyAI(Simulation):
        succeeded = False

        def start(self, seed: int) -> str:
            self.world, view = new_world(seed)
            return describe(view)

        def legal_calls(self) -> list[Call]:
            return [Call("act", {"action": action}) for action in get_args(Action)]

        @tool
        def act(self, action: Action) -> Outcome:
            """Take one step."""
            view, reward, terminated, truncated, _ = self.world.step(get_args(Action).index(action))
            self.succeeded = reward > 0
            if terminated or truncated:
                return Outcome("Done." if self.succeeded else "Failed.", done=True, reward=float(reward))
            return Outcome(describe(view)) if history else Outcome("", new_context=describe(view))

        def finish(self, episode: Episode) -> float:
            episode.metrics["success"] = self.succeeded
            return 0.0

    policies = {"random": partial(_walker, mistakes=1.0)}
    if level.startswith(("GoToLocal", "GoToRedBall", "GoToObjS")) or level == "GoToObj":
        policies |= {
            "novice": partial(_walker, mistakes=_NOVICE_MISTAKES),
            "expert": partial(_walker, mistakes=0.0),
        }
    # In some levels the limit depends on the mission.
    max_turns = max(new_world(seed)[0].max_steps for seed in range(16))
    return Task(
        simulation=BabyAI, instructions=INSTRUCTIONS, policies=policies, defaults={"max_turns": max_turns}
    )


def describe(view: dict[str, Any]) -> str:
    """List the mission, the objects in view from near to far, and the nearest wall in each direction."""
    constants, image = require("minigrid.core.constants", "minigrid"), view["image"].tolist()
    size, lines, walls = len(image), [f"Mission: {view['mission']}"], set[str]()
    places = [(ahead, right) for ahead in range(size) for right in range(-(size // 2), size // 2 + 1)]
    for ahead, right in sorted(places, key=lambda place: place[0] + abs(place[1])):
        kind_id, colour_id, state = image[size // 2 + right][size - 1 - ahead]
        kind, colour = constants.IDX_TO_OBJECT[kind_id], constants.IDX_TO_COLOR[colour_id]
        side = "" if not right else "right" if right > 0 else "left"
        if kind in ("unseen", "empty") or (kind == "wall" and ((ahead and right) or side in walls)):
            continue
        walls |= {side} if kind == "wall" else set()
        name = "wall" if kind == "wall" else f"{colour} {kind}"
        name = f"{('open', 'closed', 'locked')[state]} {name}" if kind == "door" else name
        where = f"{ahead} ahead" + f" {abs(right)} {side}" * bool(right)
        lines.append(f"{name} {where}" if ahead or right else f"You carry a {name}")
    return "\n".join(lines) + "\n"


def _walker(view: str, mistakes: float) -> Generator[Call, str, None]:
    """Walk to the mission's object, as far as the text shows it. A share of the steps is random."""
    choices = random.Random(view)
    for _ in count():
        planned = None if choices.random() < mistakes else _next_step(view, choices)
        view = yield Call("act", {"action": planned or choices.choice(get_args(Action)[:3])})


def _next_step(view: str, choices: random.Random) -> str:
    wanted, things = " ".join(view.partition("\n")[0].split()[-2:]), {}
    for name, ahead, steps, side in _THING.findall(view):
        things[int(ahead), int(steps or 0) * (-1 if side == "left" else 1)] = name
    walls = [place for place, name in things.items() if name == "wall"]

    def is_free(place: Place) -> bool:
        in_wall = any(place[0] == ahead if ahead else place[1] == right for ahead, right in walls)
        return place not in things and not in_wall and 0 <= place[0] <= 6 and abs(place[1]) <= 3

    queue, seen = deque([((0, 0), (1, 0), "")]), set()
    while queue:  # This is a breadth-first search over places and directions.
        place, facing, first = queue.popleft()
        front = place[0] + facing[0], place[1] + facing[1]
        if things.get(front) == wanted and first:
            return first
        moves = [("forward", front, facing)] * is_free(front)
        moves += [("left", place, (facing[1], -facing[0])), ("right", place, (-facing[1], facing[0]))]
        for action, *state in moves:
            if (key := tuple(state)) not in seen:
                seen.add(key)
                queue.append((key[0], key[1], first or action))
    # Turning alone does not bring the far corners into view.
    return "forward" if is_free((1, 0)) and choices.random() < 0.2 else "right"
