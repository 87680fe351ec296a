"""Whether a tiny model learns a decision that is paid for 4 contexts and 2,000 of its own tokens later.

It sees a colour and must name it. It then writes 520 tokens in each of 4 fresh contexts, which show neither
the colour nor its choice, so no critic can bring the reward forward. A warm start from a policy that
guesses teaches it the form of an episode, and nothing of the answer.
"""

import argparse
import random
import tempfile
from collections.abc import Generator
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from text_env import Episode, Outcome, Simulation, Task, Turn, train
from text_env.formatting import format_estimate

COLOURS = ["red<submit>", "blue<submit>"]
SHOWN = ["Red? ", "Blue? "]
_GUESSES = random.Random(0)
WAITS, TURN = 4, 520


class Delayed(Simulation):
    def start(self, seed: int) -> str:
        self.colour = seed % 2
        self.turns: list[Turn] = []
        return SHOWN[self.colour]

    def after_turn(self, turn: Turn) -> Outcome:
        self.turns.append(turn)
        return Outcome(done=len(self.turns) > WAITS, new_context="Wait. ")

    def finish(self, episode: Episode) -> float:
        later = sum(len(segment.token_ids) for segment in episode.model_segments) - 1
        episode.metrics["tokens_after_the_decision"] = later
        return float(self.turns[0].text.startswith(COLOURS[self.colour]))


def guess(_opening: str) -> Generator[str, str, None]:
    yield _GUESSES.choice(COLOURS)
    for _ in range(WAITS):
        yield "." * TURN


def save_model(folder: Path) -> None:
    pieces = ["?", ".", "Wait. ", *SHOWN, *COLOURS]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig.from_dict(
        shape | {"vocab_size": len(pieces), "bos_token_id": None, "eos_token_id": None}
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lam", type=float, default=1.0, help="At 0.95 the decision should not be learnt.")
    parser.add_argument("--algorithm", default="ppo")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        summary = train(
            Task(simulation=Delayed, prompt="", policies={"guess": guess}),
            model_name_or_path=Path(folder, "model"),
            output_dir=Path(folder, "run"),
            use_peft=False,
            fast_path=False,  # these episodes share nothing
            warm_start="guess",
            warm_start_episodes=64,
            warm_start_epochs=30,
            warm_start_learning_rate=3e-2,
            learning_rate=2e-3,
            max_steps=flags.steps,
            lam=flags.lam,
            algorithm=flags.algorithm,
            batch_size=32,
            mini_batch_size=8,
            pack_tokens=8192,
            max_new_tokens=TURN,
            eval_episodes=96,
        ).summary
    for name in ("warm", "after"):
        print(f"{name}: {format_estimate(summary[name])}, {summary[name]['metrics']}")


if __name__ == "__main__":
    main()
