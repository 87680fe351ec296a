"""Tiny random vision-language models with real processors, and a task that shows pictures."""

import copy
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

from tests import multimodal, tiny
from text_env import Call, Outcome, Simulation, Task, tool
from text_env.models.pictures.processor import _for_pictures

_TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "llava": ["<image>"],
    "gemma3": ["<boi>", "<soft>", "<eoi>"],
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
}
# With a token for each character, contexts would be long enough to slow the tests.
_PHRASES = ['TOOL_CALL: {"tool_name": "', '", "arguments": {"', "TOOL_RESULT: ", "go(to: integer)"]
_PHRASES += ["To call one, write a line of this form, and wait for its result:", 'parameter": "value"}}']
_FORMS = {"gemma3": "<boi>", "qwen": "<|vision_start|><|image_pad|><|vision_end|>"}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'FORM' }}{% endfor %}{% endif %}<e>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_QWEN_TOWER = multimodal.FAMILIES["qwen2_5_vl"][1]["vision_config"] | {"patch_size": 4}
_AXES = {
    "rope_parameters": multimodal.FAMILIES["qwen2_5_vl"][0]["rope_parameters"]
    | {"partial_rotary_factor": 1.0}
}
_TOWER = multimodal.FAMILIES["llava"][1]["vision_config"]
FAMILIES = {
    "idefics3": ({"model_type": "llama"}, {"vision_config": _TOWER, "scale_factor": 2}),
    "llava": multimodal.FAMILIES["llava"],
    "gemma3": multimodal.FAMILIES["gemma3"],
    "qwen2_5_vl": (_AXES, {"vision_config": _QWEN_TOWER | {"window_size": 16}}),
    "qwen3_vl": (_AXES, {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}),
    "qwen3_5": (tiny.ARCHITECTURES["qwen3_5_text"] | _AXES, {"vision_config": _QWEN_TOWER}),
}


def picture(seed, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def processor(family):
    kind = "qwen" if family.startswith("qwen") else family
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    named = {"boi_token": "<boi>", "image_token": "<soft>", "eoi_token": "<eoi>"} if kind == "gemma3" else {}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>", pad_token="<p>", **named)
    tokenizer.add_tokens(["<s>", *_TOKENS[kind]], special_tokens=True)
    tokenizer.add_tokens(_PHRASES)
    tokenizer.chat_template = _TEMPLATE.replace("FORM", _FORMS.get(kind, "<image>"))
    square = {"height": 16, "width": 16}
    images, options = {
        "idefics3": ("Idefics3", {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}),
        "llava": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": square}),
        "gemma3": ("Gemma3", {"size": square}),
        "qwen": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}),
    }[kind]
    others = {
        "idefics3": {"image_seq_len": 4},
        "llava": {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "gemma3": {"image_seq_length": 4},
    }.get(kind, {})
    made = _for_pictures(transformers.PROCESSOR_MAPPING[type(AutoConfig.for_model(family))])
    image_processor = getattr(transformers, f"{images}ImageProcessorPil")(**options)
    return made(
        image_processor=image_processor, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **others
    )


def save(folder, family):
    made, (text, others) = processor(family), copy.deepcopy(FAMILIES[family])
    tokenizer = made.tokenizer
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    text = tiny.SIZES | ids | text | {"initializer_range": 0.2, "max_position_embeddings": 2048}
    config = AutoConfig.for_model(family, text_config=text, **others)
    config.image_token_id = tokenizer.convert_tokens_to_ids(
        "<soft>" if family == "gemma3" else made.image_token
    )
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(config)
    decoder = set(model.get_decoder().parameters())
    for weight in model.parameters():  # Gemma's projector starts at zero, and the others are nearly blind.
        if weight not in decoder and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return str(Path(folder))


class Gallery(Simulation):
    """Each picture has another size. The last one opens a new context."""

    def start(self, seed):
        self.seed, self.turns = seed % 2, 0
        return ["Look\n", picture(self.seed), "\nChoose."]

    def legal_calls(self):
        return [Call("go", {"to": n}) for n in range(3)]

    @tool
    def go(self, to: int):
        self.turns += 1
        shown = ["Room", picture(10 + to, (32, 16)), picture(20 + self.turns, (8, 24))]
        if self.turns == 3:
            return Outcome("Reset.", new_context=shown[1:])
        return Outcome(shown, done=self.turns == 4, reward=to)


task = Task(simulation=Gallery, defaults={"max_new_tokens": 64, "dialect": "chat"})
