"""Tokenizers, checkpoints and adapters as they are published."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from text_env import TextEnvError, train
from text_env.models.loading.source import ModelSource

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::UserWarning")]
IDS = torch.tensor([[2, 5, 3, 7]])


def load(folder):
    return ModelSource.open(folder).load("float32", torch.device("cpu"))


def with_extra_token(template=None, **special):
    tokenizer = tiny.toy_tokenizer()
    tiny.save("model", "llama", tokenizer)
    tokenizer.add_special_tokens(special) if special else tokenizer.add_tokens(["<extra>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained("model")
    return "model"


@pytest.mark.parametrize("special", [{"extra_special_tokens": ["<extra>"]}, {"pad_token": "<extra>"}])
def test_a_special_token_that_no_text_uses_needs_no_embedding(special):
    template = "{% for m in messages %}{{ m.content if m.content is string else '<extra>' }}{% endfor %}"
    assert train(tiny.task, model_name_or_path=with_extra_token(template, **special)).finished


@pytest.mark.parametrize(
    "options", [{}, {"eos_token": "<extra>"}, {"template": "<extra>", "extra_special_tokens": ["<extra>"]}]
)
def test_a_token_that_is_used_needs_one(options):
    with pytest.raises(TextEnvError, match="Call resize_token_embeddings"):
        load(with_extra_token(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"use_dora": True},
        {"trainable_token_indices": [2, 3]},
        {"added_tokens": 2},
    ],
)
def test_a_merged_adapter_gives_its_logits_after_saving(options):
    base = AutoModelForCausalLM.from_pretrained(
        tiny.save("model", "llama", tiny.toy_tokenizer(), tie_word_embeddings=True)
    )
    if "added_tokens" in options:
        base.resize_token_embeddings(base.config.vocab_size + options["added_tokens"], mean_resizing=False)
        options = {}
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options))
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained("adapter")
    load("adapter").save_pretrained("merged")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0
    )


def test_a_prompt_tuning_adapter_is_refused(toy_model):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(AutoModelForCausalLM.from_pretrained(toy_model), config).save_pretrained("adapter")
    with pytest.raises(TextEnvError, match="prompt-tuning adapter"):
        load("adapter")
