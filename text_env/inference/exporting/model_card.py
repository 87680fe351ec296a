"""The README of an exported model."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ...config.algorithm_options import algorithm_label
from ...console.evaluation import sample_size, task_scores
from ...formatting import format_estimate
from ...runs.gains import comparable_evaluations

_EVALUATION_LABELS = {"before": "Before training", "warm": "After the warm start", "after": "This model"}
_INEXACT = "The chat template differs somewhat from the training prompt, so other programs may score lower."
_FLOAT32 = (
    "Load the weights in float32. Rounding them to the nearest bfloat16 number, as vLLM does by default, can "
    "undo much of the training. `text-env export --dtype bfloat16` rounds them without that loss."
)
_CONSTRAINED = (
    "It was trained and scored with constrained decoding, which allowed only valid calls. Without such "
    "constraints it may write invalid ones. `text-env eval --constrain off` measures that."
)
_WITH_TEMPLATE = """The chat template writes the training prompt, so other programs work too.
If an agent program was trained, pass its system message as well. In training, the tools' schemas had no
`title`, `strict` or `additionalProperties: false`.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained({name}), AutoTokenizer.from_pretrained({name})
tools = None  # List the tools that the model was trained with.
messages = [{{"role": "user", "content": "Your question"}}]
prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=64{stops})[0]))
```"""


def model_card(
    name: str,
    config: Mapping[str, Any],
    summary: Mapping[str, Any],
    has_task: bool,
    is_exact: bool,
    dtype: str,
    stops: Sequence[str],
) -> str:
    """Return the model card as Markdown. It contains no path from the machine that trained the model.

    `summary` is the run's. For a checkpoint it has only `steps`, and it is empty if nothing is known.
    """
    steps = summary.get("final_step", summary.get("steps", f"up to {config['max_steps']}"))
    base, task = config["model_name_or_path"], Path(config["task"] or "a task from Python").name
    on_hub, algorithm = not Path(base).is_absolute() and " " not in base, algorithm_label(config["algorithm"])
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": base} if on_hub else {}
    header |= {"tags": ["text-env", "tool-use", algorithm.lower()]}  # type: ignore[dict-item]
    facts = {
        "Task": task,
        "Base model": base if on_hub else Path(base).name,
        **({"Its commit": config["base_revision"]} if on_hub and config.get("base_revision") else {}),
        "Tools": ", ".join(config["tools"]) or "none",
        "Dialect": config["dialect"],
        "Warm start": Path(config["warm_start"] or "none").name,
        "Algorithm": algorithm,
        "Steps": f"{steps}, with {config['batch_size']} episodes each",
        "Weights": f"LoRA of rank {config['lora_r']}, merged" if config["use_peft"] else "all trained",
    }
    lines = ["---", yaml.safe_dump(header, sort_keys=False).strip(), "---", "", f"# {_inline_code(name)}", ""]
    lines += ["This model was trained with text-env to use tools. The base model's licence applies.", ""]
    lines += [f"- {label}: {_inline_code(text)}" for label, text in facts.items()]
    if config["load_in_4bit"]:
        lines += ["", "The adapter was trained on 4-bit weights and merged into their dequantised values."]
    if _was_constrained(config):
        lines += ["", _CONSTRAINED]
    if "after" in summary:
        lines += [
            "",
            "## Scores",
            "",
            f"These are means of {sample_size(summary['after'])} of the {config['eval_split']}",
        ]
        lines += [f"split, at temperature {config['temperature']:g}, measured before export.", ""]
        lines += [
            f"- {_EVALUATION_LABELS[key]}: {format_estimate(summary[key])}"
            for key in comparable_evaluations(summary)
        ]
        if "difference" in summary:
            lines.append(f"- Gain, on the same problems: {format_estimate(summary['difference'], '+')}")
        if tasks := task_scores(summary["after"], summary.get("difference")):
            lines += ["", "Each task has an equal share in those means.", ""]
            lines += [f"- {_inline_code(task)}: {score}" for task, score in tasks.items()]
    lines += ["", "## Use", "", *_usage(name, config, has_task, stops)]
    notes = [_INEXACT] * (not is_exact) + [_FLOAT32] * (dtype == "float32")
    notes += [f"A turn ends at {' or '.join(map(_inline_code, stops))}, so send those as `stop`."] * bool(
        stops
    )
    return "\n\n".join(["\n".join(lines), *notes]) + "\n"


def _was_constrained(config: Mapping[str, Any]) -> bool:
    wordings = config["wording"].get("tasks", {None: config["wording"]}).values()
    has_lists = any(wording.get("lists_calls") for wording in wordings)
    return config["constrain"] in ("calls", "required") or (config["constrain"] == "legal" and has_lists)


def _usage(name: str, config: Mapping[str, Any], has_task: bool, stops: Sequence[str]) -> list[str]:
    task_name, wording = next(iter(config["wording"].get("tasks", {None: config["wording"]}).items()))
    name = re.sub(r"[`\s]", "_", name) if re.search(r"[`\r\n]", name) else name
    command = shlex.join(["text-env", "serve", name, *(["--task_name", task_name] if task_name else [])])
    lines = ["This command serves the model through the OpenAI API, with the prompts that it was trained on."]
    lines += ["Send it your tools and messages as usual.", "", "```sh", command, "```"]
    if not wording["simulated"]:
        # The function names stand for the user's own. A registered task brings its tools along.
        tools = f", tools={{{', '.join(f'{json.dumps(n)}: ...' for n in wording['shared_tools'])}}}"
        options = tools * bool(wording["shared_tools"] and not has_task)
        options += f", task_name={json.dumps(task_name)}" * bool(task_name)
        hint = " Put your functions in place of the dots." * ("..." in options)
        lines += [
            "",
            f"This runs the model together with its tools.{hint}",
            "",
            "```python",
            "import text_env",
            "",
        ]
        lines += [
            f"agent = text_env.load_agent({json.dumps(name)}{options})",
            'agent.ask("Your question").show()',
            "```",
        ]
    stopping = f", stop_strings={json.dumps(list(stops))}, tokenizer=tokenizer" if stops else ""
    return [*lines, "", _WITH_TEMPLATE.format(name=json.dumps(name), stops=stopping)]


def _inline_code(text: str) -> str:
    return f"`{' '.join(text.replace('`', ' ').split())}`"
