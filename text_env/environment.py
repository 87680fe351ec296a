"""`TextEnvironment`, with the API of trl 0.11.4. The runner supplies each step of an episode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .config.groups import RolloutSettings
from .dialects.codec import Codec
from .dialects.request_call import RequestCall
from .errors import TextEnvError
from .records.episode import Episode
from .records.history import TextHistory
from .records.segment import Segment
from .rollout.contexts import check_prompt_fits
from .rollout.execution.calls import execute_calls
from .rollout.execution.threads import ThreadPool
from .rollout.players.player import Player, WrittenTurn
from .rollout.runner import Runner
from .rollout.state import EpisodeState
from .tasks.simulation import finite
from .tasks.tools.tool import Function, Tool, by_name, wrap_for_queries

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


class TextEnvironment:
    """Lets a model and its tools take turns, and records who wrote each token.

    `run` answers queries with the tools given here. All episodes advance in lock step through `generate`,
    `tasks_end_check` and `step`, which a subclass may override. All state is in the histories, so an override
    may replace those.

    Every argument, and each of the four markers such as `call_token`, is an attribute that you may change
    between runs.

    Args:
        model: A causal or seq2seq language model, with or without a value head.
        tokenizer: The model's tokenizer.
        tools: A dict of callables, or a list in which each is named after its function or class.
        reward_fn: It receives the model's last text in each episode, and returns their rewards.
        prompt: The text that comes before every query.
        max_turns: The maximum number of turns. The call in the last turn is still executed.
        max_tool_response: Tool results are shortened to this many characters.
        max_length: The maximum number of tokens in a context. The model's context window also applies.
        generation_kwargs: Sampling options, with the names that `model.generate` uses.
        max_tool_reponse: The spelling of `max_tool_response` in trl 0.11.4.
        player: A `Player` that writes the turns in place of `model`.
        concurrency: How many episodes may call their tools at once, on as many threads.
    """

    def __init__(
        self,
        model: Any = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        tools: Mapping[str, Function] | Iterable[Function] | None = None,
        reward_fn: Callable[..., Iterable[Any]] | None = None,
        prompt: str | None = None,
        max_turns: int = 4,
        max_tool_response: int = 100,
        max_length: int | None = None,
        generation_kwargs: Mapping[str, Any] | None = None,
        *,
        max_tool_reponse: int | None = None,
        player: Player | None = None,
        concurrency: int = 1,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.tools = tools if isinstance(tools, dict) else by_name(tools or ())
        self.reward_fn = reward_fn
        self.prompt = prompt
        self.max_turns = max_turns
        self.max_tool_response = max_tool_response if max_tool_reponse is None else max_tool_reponse
        self.max_length = max_length
        self.generation_kwargs = {} if generation_kwargs is None else generation_kwargs
        self.request_token, self.call_token, self.response_token, self.submit_token = RequestCall().markers
        self.current_device = getattr(model, "device", "cpu")
        self.is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self.concurrency = concurrency
        self._player = player
        self._cache: dict[str, tuple[Any, Any]] = {}
        self._last_turns: list[list[Segment]] = []

    @property
    def player(self) -> Player:
        """Who writes the turns: the `player` that was passed, or else the model."""
        if self._player is not None or self.model is None:
            return self._player or Player()
        from .legacy.generation_kwargs import player_from_kwargs
        from .legacy.seq2seq import policy_of

        policy = self._cached("policy", id(self.model), lambda: policy_of(self.model))
        key = id(self.model), id(self.tokenizer), dict(self.generation_kwargs)
        player: Player = self._cached(
            "player", key, lambda: player_from_kwargs(policy, self.tokenizer, self.generation_kwargs)
        )
        return player

    def run(
        self, queries: Iterable[str], **reward_kwargs: Any
    ) -> "tuple[list[Tensor], list[Tensor], list[Tensor], list[Any], list[TextHistory]]":
        """Play one episode per query. Return query tokens, response tokens, masks, rewards and histories."""
        loop, histories = self._runner.loop, []
        for query in queries:
            history = TextHistory.from_segments([loop.codec.segment("prompt", (self.prompt or "") + query)])
            history.device = getattr(self.model, "device", "cpu")
            check_prompt_fits(history, loop.player.context_window, "the model's context window")
            histories.append(history)
        turns_left = [self.max_turns] * len(histories)
        with loop.player.session():
            while unfinished := [i for i, h in enumerate(histories) if turns_left[i] > 0 and not h.completed]:
                playing = unfinished[: _how_many_fit(loop.player, [histories[index] for index in unfinished])]
                shown = [i for i, history in enumerate(histories) if history.completed or i in playing]
                for index, history in zip(shown, self._take_turn([histories[i] for i in shown]), strict=True):
                    histories[index] = history
                    turns_left[index] -= 1
        for history in histories:
            if not history.completed:
                history.complete(truncated=True)
        if histories:
            self.compute_reward(histories, **reward_kwargs)
        parts = [history.split_query_response_tokens() for history in histories]
        tokens, responses, masks = ([part[column] for part in parts] for column in range(3))
        return tokens, responses, masks, [history.reward for history in histories], histories

    def _take_turn(self, histories: list[TextHistory]) -> list[TextHistory]:
        histories = self.tasks_end_check(self.generate(histories))
        histories = ThreadPool(self.concurrency).map(self.step, histories)
        return self.tasks_end_check(histories, model_turn=False)

    def generate(self, histories: list[TextHistory]) -> list[TextHistory]:
        """Append the model's next turn to each history that is not completed."""
        loop = self._runner.loop
        for history in histories:
            if not history.completed and loop.is_full(history):
                history.complete(truncated=True)
        unfinished = [history for history in histories if not history.completed]
        self._last_turns = []
        responses = self._generate_batched([history.tokens for history in unfinished])
        for index, (history, response) in enumerate(zip(unfinished, responses, strict=True)):
            ids = response.tolist()
            segments = self._last_turns[index] if index < len(self._last_turns) else []
            # The sampled segments carry log-probabilities, but an override may have returned other tokens.
            if not segments or ids != _token_ids(segments):
                segments = [Segment("model", loop.codec.decode(ids), ids)]
            for segment in segments:
                history.add(segment)
        return histories

    def _generate_batched(
        self, query_tensors: "Sequence[Tensor]", batch_size: int = 16, pad_to_multiple_of: int | None = None
    ) -> "list[Tensor]":
        """Return the model's next turn after each query. The engine chooses the batch size."""
        prompts = [TextHistory.from_segments([Segment("prompt", "", q.tolist())]) for q in query_tensors]
        turns = self._runner.take_turns(prompts)
        self._last_turns = [turn.segments if isinstance(turn, WrittenTurn) else [] for turn in turns]
        pairs = zip(query_tensors, self._last_turns, strict=True)
        return [query.new_tensor(_token_ids(segments)) for query, segments in pairs]

    def tasks_end_check(self, histories: list[TextHistory], model_turn: bool = True) -> list[TextHistory]:
        """Complete each history that `task_end_check` reports as ended."""
        for history in histories:
            self._complete_if_ended(history, model_turn)
        return histories

    def task_end_check(self, history: TextHistory, model_turn: bool = True) -> tuple[bool, bool]:
        """Return whether a history is truncated, and whether it has ended.

        `model_turn` says whether the history ends in the model's turn or in a tool's result.
        """
        loop, state = self._runner.loop, _state_of(history)
        if history.completed:
            return False, False
        if not model_turn:
            return loop.is_full(history), loop.is_full(history)
        if self._contains_eos(history.segments[-1]):
            return False, True
        if (parsed := loop.parse(state)).calls:
            return False, False
        return loop.end_reason(state, parsed) == "max_length", True

    def step(self, history: TextHistory) -> TextHistory:
        """Execute the call in the last turn and append its result, unless the history has ended."""
        self._complete_if_ended(history, model_turn=True)
        if not history.completed:
            loop, state, text = self._runner.loop, _state_of(history), history.last_turn_text
            loop.record_turn(state, loop.parse(state))
            call = RequestCall.call_of(text, *self.parse_tool_call(text))
            if outcome := execute_calls(state, [call], self._find_tool, self.max_tool_response):
                loop.append_results(state, outcome)
        return history

    def parse_tool_call(self, text: str) -> tuple[str, str] | tuple[None, None]:
        """Return the name of the tool that `text` calls, and the query."""
        return self._markers.parse(text) or (None, None)

    def compute_reward(self, histories: list[TextHistory], **reward_kwargs: Any) -> list[TextHistory]:
        """Call `reward_fn` once, on the model's last text in each history, and set each `reward`."""
        if self.reward_fn is None:
            raise TextEnvError("This TextEnvironment has no `reward_fn` to score its episodes with.")
        returned = self.reward_fn([_final_text(history) for history in histories], **reward_kwargs)
        rewards = list(returned) if isinstance(returned, Iterable) else [returned]
        if len(rewards) != len(histories):
            raise TextEnvError(f"`reward_fn` returned {len(rewards)} rewards for {len(histories)} episodes.")
        for index, (history, reward) in enumerate(zip(histories, rewards, strict=True)):
            finite(reward, f"Reward {index} from `reward_fn`")
            history.reward = reward
        return histories

    def _complete_if_ended(self, history: TextHistory, model_turn: bool) -> None:
        if not history.completed:
            truncated, ended = self.task_end_check(history, model_turn=model_turn)
            if ended:
                history.complete(truncated=truncated)

    def _contains_eos(self, segment: Segment) -> bool:
        """The token can be anywhere in a turn, because `eos_token_id=-1` lets sampling continue past it."""
        if segment.source != "model" or self.tokenizer is None or self.tokenizer.eos_token is None:
            return False
        if segment.token_texts is None:  # The caller appended it, so its tokens may not match its text.
            return str(self.tokenizer.eos_token) in segment.text
        return self.tokenizer.eos_token_id in segment.token_ids

    def _find_tool(self, name: str) -> Tool | None:
        if name not in self.tools:
            return None
        function = self.tools[name]
        tool: Tool = self._cached(f"tool {name}", id(function), lambda: wrap_for_queries(function, name))
        return tool

    @property
    def _markers(self) -> RequestCall:
        return RequestCall(self.request_token, self.call_token, self.response_token, self.submit_token)

    @property
    def _runner(self) -> Runner:
        """A runner with the current values of the attributes. trl validated none of them."""
        dialect, tokenizer = self._markers, self.tokenizer
        key = id(tokenizer), len(tokenizer or ()), dialect.markers
        codec = self._cached("codec", key, lambda: Codec(tokenizer, dialect.markers))
        limits = {name: getattr(self, name) for name in ("max_turns", "max_length", "max_tool_response")}
        return Runner(self.player, dialect, codec, RolloutSettings.model_construct(**limits))

    def _cached(self, name: str, key: Any, build: Callable[[], Any]) -> Any:
        """Return an object that is costly to build. It is built again when `key` has changed."""
        if name not in self._cache or self._cache[name][0] != key:
            self._cache[name] = key, build()
        return self._cache[name][1]


def _state_of(history: TextHistory) -> EpisodeState:
    return EpisodeState(Episode([history]))


def _token_ids(segments: Sequence[Segment]) -> list[int]:
    return [token for segment in segments for token in segment.token_ids]


def _how_many_fit(player: Player, histories: Sequence[TextHistory]) -> int:
    if player.engine is None:
        return len(histories)
    return player.engine.how_many_fit(
        [history.token_ids for history in histories], player.max_new_tokens or 0
    )


def _final_text(history: TextHistory) -> str:
    """Return the model's last text. It is empty if the history was truncated before the model wrote any."""
    written = [segment.text for segment in history.segments if segment.source == "model"]
    return written[-1] if written else "" if history.truncated else history.last_text_segment
