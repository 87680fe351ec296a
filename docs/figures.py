"""Draws the README's figures from real runs. To regenerate them, run these commands:

flags="--max_steps 14 --lora_alpha 32 --eval_steps 2 --validation_episodes 32"
make train ARGS="$flags --output_dir runs/calculator"
text-env scratch --task examples/taxi.py --output_dir models/taxi
text-env train --task examples/taxi.py --model_name_or_path models/taxi --output_dir runs/taxi
python docs/figures.py runs/calculator runs/taxi
"""

import argparse
import io
import re
from pathlib import Path

from rich.console import Console

from text_env import Run
from text_env_visualize.listing import ORDERS, Reader
from text_env_visualize.plot import plot
from text_env_visualize.transcript import Transcript


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("taxi_run")
    arguments, folder = parser.parse_args(), Path(__file__).parent
    (folder / "taxi.png").write_bytes(plot([Run.open(arguments.taxi_run)], ".png", ["reward/mean"]))
    run = Run.open(arguments.run)
    (folder / "curve.png").write_bytes(plot([run], ".png", ["reward/mean"]))

    console = Console(record=True, file=io.StringIO(), width=76)
    ranked = sorted(run.entries("step-000004"), key=ORDERS["best first"])
    for entry in ranked[0], ranked[-1]:
        transcript = Transcript(Reader(run).blocks(entry), "advantage")
        console.print(transcript.table(), "")
    console.print(transcript.legend())
    svg = console.export_svg(title="The best and the worst episode of step 4")
    # rich's SVG links to web fonts. We remove the links, so that the image loads nothing from the network.
    (folder / "transcript.svg").write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL), "utf-8")


if __name__ == "__main__":
    main()
