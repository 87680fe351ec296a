"""The colour palettes, and the modes in which tokens can be coloured.

The token colours contrast blue with orange and differ in lightness, so readers with any common form of colour
blindness can tell them apart. They are light backgrounds behind black text, so they work with both dark and
light themes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

RGB = tuple[int, int, int]
LOW: RGB = (240, 138, 36)
ZERO: RGB = (240, 240, 240)
HIGH: RGB = (74, 158, 232)
SOURCES = {"model": "#9fd2f5", "tool": "#f5e08a", "forced": "#b07cc6", "character": "#66bb7a"}
"""The background colour for each segment source. Prompt text has no background."""
LINES = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]
"""The line colours for the curves of different runs, from the Okabe-Ito palette."""


@dataclass(frozen=True)
class Mode:
    """One way to colour the model's tokens, as selected by `--color_by`."""

    title: str
    field: str = ""
    """The attribute of `Segment` that contains this mode's per-token numbers."""
    min_scale: float = 1
    """The lower bound of `scale`. It keeps small numbers pale, so that noise does not look important."""
    low_label: str = ""
    """The legend's text for the negative end of the scale."""
    high_label: str = ""
    """The legend's text for the positive end. It is empty if the numbers cannot be positive."""
    missing_reason: str = ""
    """Why an episode may have no such numbers. The legend shows it after the word "because"."""

    def scale(self, numbers: Iterable[float | None]) -> float:
        """Return the magnitude that gets the full colour: the largest one, but at least `min_scale`."""
        return max([self.min_scale, *(abs(number) for number in numbers if number is not None)])


MODES = {
    "source": Mode("source"),
    "advantage": Mode("advantage", "advantages", 1, "pushed down", "pushed up", "it was not trained on"),
    "value": Mode("value", "values", 1e-3, "expects less reward", "expects more", "no critic evaluated it"),
    "logprob": Mode("log-probability", "logprobs", 3, "unlikely", "", "no model sampled it"),
    "kl": Mode(
        "KL",
        "kls",
        0.5,
        "less likely than reference",
        "more likely",
        "no reference model was used (see --kl_coef)",
    ),
    "teacher": Mode(
        "teacher",
        "teacher_kls",
        0.5,
        "the teacher likes it more",
        "the teacher disagrees",
        "no teacher read it (see --teacher_model)",
    ),
}


def shade(number: float, scale: float) -> str:
    """Return a hex colour between `ZERO` and `HIGH` (for a positive number) or `LOW` (for a negative one)."""
    fraction, full_colour = min(abs(number) / scale, 1), HIGH if number > 0 else LOW
    return "#" + "".join(
        f"{round(zero + fraction * (full - zero)):02x}" for zero, full in zip(ZERO, full_colour, strict=True)
    )
