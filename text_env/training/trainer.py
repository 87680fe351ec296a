"""The trainer. Each step plays a batch of problems, computes advantages, and updates the policy."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..algorithms.actions import is_trainable
from ..algorithms.algorithm import Algorithm, Group
from ..config.groups import StepSettings, WarmStartSettings
from ..config.seeds import keyed_seed
from ..errors import TextEnvError
from ..models.loading.precision import is_half_precision
from ..records.episode import Episode, Problem
from ..tasks.rewards.reward_funcs import TrainerState
from . import signals
from .callbacks.callback import Callback
from .rollback import Rollback, prepare_rollback
from .sampling.batch_size import BatchSize
from .sampling.rollouts import Rollouts
from .sft.demonstrations import Demonstrations
from .sft.warm_start import batch_count, sft_batches
from .state import LearningState, RunState, storable_state
from .update.correction import Correction
from .update.kl_penalty import KLPenalty
from .update.metrics import critic_metrics, episode_metrics, update_metrics
from .update.optimiser import scheduled_rate
from .update.update import Update, examples_for

_MAX_EMPTY_STEPS = 5


class Trainer:
    """Trains a policy on a task. Logging, validation, checkpoints and time limits are its `callbacks`.

    An interrupted step is rolled back, so that `state` and the weights describe a complete step. A warm start
    or a large model has no rollback: there, Ctrl-C waits for the update, and an error in it leaves
    `weights_match_state` false. In distributed training, every process has a trainer with the same state.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        algorithm: Algorithm,
        correction: Correction,
        kl_penalty: KLPenalty,
        update: Update,
        settings: StepSettings,
        seed: int,
    ) -> None:
        self.task, self.runner, self.problems = rollouts.task, rollouts.runner, rollouts.problems
        self.rollouts, self.correction = rollouts, correction
        self.algorithm, self.kl_penalty, self.update = algorithm, kl_penalty, update
        self.settings, self.seed = settings, seed
        self.policy, self.optimizer, self.processes = update.policy, update.optimizer, update.processes
        self.callbacks: list[Callback] = []
        self.stop_requested = False
        self.weights_match_state = True
        self._learning_rate: float = self.optimizer.defaults["lr"]
        self._empty_steps = 0
        self._batch_size = BatchSize(settings.batch_size, settings.batch_turns)
        # Each component has its own fields in `LearningState`.
        self._components = rollouts, kl_penalty, update, self._batch_size
        self.state = RunState(learning=self._learning_state(step=0))

    def train(self, last_step_is_logged: bool = True) -> list[Episode]:
        """Take steps until `max_steps` or `stop`. Return the episodes of the last one.

        If a resumed run stopped before the callbacks had finished with its last step, they get it again,
        with no episodes.
        """
        episodes: list[Episode] = []
        with self._reporting_failure():
            self._notify(lambda callback: callback.on_train_begin(self))
            if not last_step_is_logged:
                self._end_step([])
            while self.state.step < self.settings.max_steps and not self._should_stop():
                episodes, _ = self.step()
            self._notify(lambda callback: callback.on_train_end(self))
        return episodes

    def step(self) -> tuple[list[Episode], dict[str, Any]]:
        """Take one RL step. Return its episodes and its metrics."""
        started, step = time.perf_counter(), self.state.step + 1
        episodes = self._roll_out(step)
        self._notify(lambda callback: callback.on_rollout_end(self, episodes))
        played = time.perf_counter()

        with self._changing_weights(prepare_rollback(self.optimizer)):
            metrics = {"step": step} | episode_metrics(episodes) | self.learn(episodes)
            metrics |= self.problems.record(episodes)
            metrics |= {"time/rollout": played - started, "time/update": time.perf_counter() - played}
            with signals.deferred():
                self._notify(lambda callback: callback.on_update_end(self, metrics, episodes))
                self.state.learning, self.state.metrics = self._learning_state(step), metrics
                self.state.seconds += time.perf_counter() - started
                self.weights_match_state = True
                self.rollouts.note_version(step)
        return episodes, self._end_step(episodes)

    def play(
        self, problems: Sequence[Problem], key: int | str, progress: TrainerState | None = None
    ) -> Iterator[Episode]:
        """Play problems with the current policy, shared among the processes. `key` seeds the sampling."""
        return self.rollouts.play(problems, key, progress)

    def learn(self, episodes: list[Episode]) -> dict[str, Any]:
        """Update the policy on a batch of episodes, in which groups are consecutive. Return the metrics."""
        self._count_empty_steps(episodes)
        groups, selection_metrics = self.algorithm.select(self._groups(episodes))
        metrics: dict[str, Any] = {"replay_gap": None, **selection_metrics}
        if not (selected := [episode for group in groups for episode in group]):
            return metrics
        mismatch = self.correction.measure(selected, self.state.step)
        kl_coef, kl_metrics = self.kl_penalty.measure(selected)
        taught = self.update.teacher.read(selected, self.processes) if self.update.teacher else None
        if not (examples := examples_for(self.algorithm, groups, kl_coef, self.correction.weights, taught)):
            return metrics | kl_metrics | mismatch
        metrics |= critic_metrics(examples) if self.algorithm.needs_critic else {}
        metrics["learning_rate"] = self._set_learning_rate()
        reports = self.update(self.algorithm, examples, keyed_seed(self.seed, "minibatches", self.state.step))
        is_half = is_half_precision(self.policy.model, self.update.accelerator.mixed_precision)
        return metrics | kl_metrics | update_metrics(reports, is_half) | mismatch

    def warm_start(self, demonstrations: Demonstrations, settings: WarmStartSettings) -> None:
        """Fine-tune on demonstrations, or continue doing so. `state.warm_start` is set at the end."""
        state, total = self.state, batch_count(len(demonstrations.episodes), settings)
        started, done = time.perf_counter() - state.sft_seconds, len(state.sft_losses)
        losses = sft_batches(
            self.update, demonstrations.episodes, settings, self._learning_rate, self.seed, done
        )
        with self._reporting_failure():
            self._notify(lambda callback: callback.on_warm_start_begin(self, total - done))
            while len(state.sft_losses) < total and not self._should_stop():
                with self._changing_weights(rollback=None):
                    state.sft_losses.append(next(losses))
                    state.sft_seconds, self.weights_match_state = time.perf_counter() - started, True
                self._notify(
                    lambda callback: callback.on_warm_start_batch_end(self, total - len(state.sft_losses))
                )
            if len(state.sft_losses) == total:
                with signals.deferred():
                    self.optimizer.state.clear()
                    state.warm_start = demonstrations.summary(state.sft_losses, state.sft_seconds)
                    state.sft_losses = []
            self._notify(lambda callback: callback.on_warm_start_end(self))

    def stop(self) -> None:
        """Ask the trainer to finish after the current step. The run is then saved and evaluated as usual."""
        self.stop_requested = True

    def close(self) -> None:
        """Stop any rollout that is running ahead, and release the engine."""
        self.rollouts.close()

    def weights_replaced(self, step: int) -> None:
        """Note that the policy now has the weights of another step. It can play, but not train further."""
        self.weights_match_state = False
        self.rollouts.note_new_weights()
        self.rollouts.note_version(step)

    def tensors(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors, by label. The reference model is frozen at the first RL step."""
        return self.update.tensors() | (self.kl_penalty.tensors() if self.state.step else {})

    def restore(self, state: RunState, tensors: Mapping[str, Tensor]) -> None:
        """Continue from a checkpoint. The policy must already have that checkpoint's weights."""
        self.state, stored = state, state.learning.model_dump(by_alias=False)
        self._empty_steps = state.learning.empty_steps
        self.algorithm.load_state(stored["algorithm"])
        for component in self._components:
            component.load_state(stored)
        self.kl_penalty.load_tensors(tensors)
        self.update.load_tensors(tensors)

    def _learning_state(self, step: int) -> LearningState:
        fields = {"step": step, "empty_steps": self._empty_steps, "algorithm": storable_state(self.algorithm)}
        for component in self._components:
            fields |= component.state()
        return LearningState.model_validate(fields)

    def _roll_out(self, step: int) -> list[Episode]:
        """Play a batch, and then any further problems that the algorithm asks for."""
        size, rounds = self.algorithm.episodes_per_problem, 1
        episodes = self.rollouts.for_step(step, self._batch_size.problems(size), size)
        while (wanted := self.algorithm.more_problems(self._groups(episodes), rounds)) > 0:
            rounds += 1
            episodes += self.rollouts.more_for_step(step, rounds, wanted, size)
        self._batch_size.record(episodes)
        self.rollouts.look_ahead(step + 1, self._batch_size.problems(size), size)
        return episodes

    def _groups(self, episodes: Sequence[Episode]) -> list[Group]:
        size = self.algorithm.episodes_per_problem
        starts = range(0, len(episodes), size)
        return [list(filter(is_trainable, episodes[start : start + size])) for start in starts]

    def _end_step(self, episodes: list[Episode]) -> dict[str, Any]:
        metrics = dict(self.state.metrics)
        self._notify(lambda callback: callback.on_step_end(self, metrics, episodes))
        return metrics

    def _set_learning_rate(self) -> float:
        rate = scheduled_rate(self.settings, self._learning_rate, self.state.step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        return rate

    def _count_empty_steps(self, episodes: list[Episode]) -> None:
        """Stop a run in which several steps in a row have had nothing to train on."""
        self._empty_steps = 0 if any(map(is_trainable, episodes)) else self._empty_steps + 1
        if self._empty_steps >= _MAX_EMPTY_STEPS:
            has_prompt = bool(episodes[0].histories[0].text)
            no_turn = "its prompt fills the context" if has_prompt else "its program got no reply"
            reason = episodes[0].unscored or (
                f"the constraints left no choice before it ended with {episodes[0].end}"
                if episodes[0].turns
                else no_turn
            )
            raise TextEnvError(
                f"{_MAX_EMPTY_STEPS} steps in a row had no episode to train on. One reason: {reason}"
            )

    def _should_stop(self) -> bool:
        return any(self.processes.gather(lambda: [self.stop_requested]))

    def _notify(self, call: Callable[[Callback], None]) -> None:
        for callback in self.callbacks:
            call(callback)

    @contextmanager
    def _changing_weights(self, rollback: Rollback | None) -> Iterator[None]:
        """Guard a block that steps the optimiser, and that sets `weights_match_state` when it is done.

        If the block fails after a weight has changed, the weights are rolled back. Without a rollback, Ctrl-C
        and SIGTERM wait until the block has finished.
        """

        def before_optimiser_step(*_: Any) -> None:
            if self.weights_match_state and rollback is None:
                stack.enter_context(
                    signals.deferred(lambda: self._notify(lambda c: c.on_interrupt_delayed(self)))
                )
            self.weights_match_state = False
            self.rollouts.note_new_weights()

        # accelerate's wrapper does not pass hooks on to the optimiser inside it.
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        with ExitStack() as stack, optimizer.register_step_pre_hook(before_optimiser_step):
            try:
                yield
            finally:
                if rollback and not self.weights_match_state:
                    rollback()
                    self.weights_match_state = True

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with ExitStack() as stack:  # Every callback is told, in order, even if an earlier one raises.
                for callback in reversed(self.callbacks):
                    stack.callback(callback.on_failure, self)
            raise
