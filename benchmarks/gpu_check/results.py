"""What a check found, and how that is printed."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Speed:
    """One step of text-env or of the baseline."""

    tokens: int
    """The number of tokens that the model wrote."""
    rollout_seconds: float
    update_seconds: float

    @property
    def seconds(self) -> float:
        return self.rollout_seconds + self.update_seconds

    def describe(self, peak_bytes: int) -> str:
        return (
            f"{self.tokens / self.seconds:,.0f} tokens/s "
            f"(rollout {self.rollout_seconds:.2f} s, update {self.update_seconds:.2f} s), "
            f"peak memory {peak_bytes / 1e9:.1f} GB"
        )


@dataclass
class Result:
    lines: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    has_raised: bool = False
    """If so, the process may be unable to use the GPU again."""

    def require(self, condition: object, failure: str) -> None:
        if not condition:
            self.failures.append(failure)

    def require_at_most(self, name: str, value: float, limit: float) -> None:
        """Record a measurement. NaN fails, like a value over the limit."""
        self.lines.append(f"{name}: {value:.2g} (limit {limit:.2g})")
        self.require(value <= limit, f"The {name} is over its limit.")

    def compare(self, name: str, ours: Speed, theirs: Speed, peak_bytes: int) -> None:
        self.require(ours.tokens == theirs.tokens, f"{name} wrote {theirs.tokens} tokens, not {ours.tokens}.")
        ratio = theirs.seconds / ours.seconds
        self.lines.append(f"{name}: {theirs.describe(peak_bytes)}. text-env is {ratio:.2f} times as fast.")

    @property
    def status(self) -> str:
        return "FAILED" if self.failures else "passed"

    def describe(self) -> str:
        texts = [*self.lines, *self.failures]
        return "\n".join(f"    {line}" for text in texts for line in text.splitlines())
