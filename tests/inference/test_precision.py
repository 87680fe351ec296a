"""A run is used in the precision that it was trained in, and its export scores like it."""

import bitsandbytes
import pytest
import torch
import yaml
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import eager, tiny
from text_env import AutoModelForCausalLMWithValueHead, load_agent, train
from text_env.cli.main import main
from text_env.config.groups import LoraSettings
from text_env.models.loading.lora import add_lora
from text_env.models.loading.precision import rounded, set_compute_dtype
from text_env.models.loading.source import ModelSource
from text_env.models.policy import Policy

pytestmark = pytest.mark.usefixtures("in_tmp")
CPU = torch.device("cpu")
TEXT = [2, 5, 5, 3, 5, 6, 5, 5, 7, 5, 5] * 8


def lora_run(model, output_dir="run", **settings):
    settings = {"use_peft": True, "max_steps": 1, "batch_size": 2} | settings
    return train(tiny.__file__, model_name_or_path=model, output_dir=output_dir, **settings)


def model_of(run):
    return load_agent(run)._runner.player.engine.policy.model


@pytest.fixture
def loaded(monkeypatch):
    """The type of each model that gets loaded, and whether it is quantised."""
    kinds, original = [], Policy.__init__

    def recording(policy, model, *arguments):
        kinds.append((str(model.dtype).removeprefix("torch."), getattr(model, "is_quantized", False)))
        original(policy, model, *arguments)

    monkeypatch.setattr(Policy, "__init__", recording)
    return kinds


@pytest.mark.parametrize("in_4bit", [False, True])
def test_a_run_is_reloaded_in_the_type_that_auto_chose(toy_model, loaded, monkeypatch, in_4bit):
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr("text_env.training.run.setup.resolve_dtype", lambda *_: "bfloat16")
        run = lora_run(toy_model, dtype="auto", load_in_4bit=in_4bit)
    train(resume_from_checkpoint="run", max_steps=2, dtype="auto")
    assert main(["eval", "--run", "run", "--episodes", "1", "--against", "start"]) == 0
    assert (
        main(["eval", "--task", tiny.__file__, "--model_name_or_path", "run/final", "--episodes", "1"]) == 0
    )
    load_agent(run)
    lora_run(run.final, "next")
    assert loaded == [("bfloat16", in_4bit)] * 7


def test_the_user_may_name_another_type_and_each_run_of_a_comparison_has_its_own(toy_model, loaded):
    run = lora_run(toy_model, dtype="bfloat16")
    lora_run(run.final, "full", use_peft=False, dtype="auto")
    load_agent(run, dtype="float32")
    compare = ["eval", "--run", "full", "--against", "run", "--episodes", "1"]
    assert main([*compare, "--dtype", "float32"]) == main(compare) == 0
    assert [dtype for dtype, _ in loaded] == ["bfloat16", *["float32"] * 5, "bfloat16"]


def test_a_stored_auto_without_lora_means_float32_and_rounding_it_gets_a_warning(toy_model, caplog):
    settings = lora_run(toy_model, use_peft=False).final / "text_env.yaml"
    settings.write_text(yaml.safe_dump(yaml.safe_load(settings.read_text()) | {"dtype": "auto"}))
    load_agent("run")
    assert "may round" not in caplog.text
    load_agent("run", dtype="bfloat16")
    assert "may round much of that training away" in caplog.text


@pytest.mark.parametrize("in_4bit", [False, True])
def test_an_agent_and_an_export_keep_an_update_that_is_smaller_than_bfloat16s_steps(in_4bit):
    wide = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    base = tiny.save("model", "llama", tiny.toy_tokenizer(), spread=0.05, **wide)
    run = lora_run(base, dtype="bfloat16", load_in_4bit=in_4bit)
    # One small step of gradient ascent on a text replaces what the run has learnt.
    model = add_lora(ModelSource.open(base).load("bfloat16", CPU, in_4bit), LoraSettings())
    Policy(model).model(input_ids=torch.tensor([TEXT]), labels=torch.tensor([TEXT])).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=2e-4).step()
    model.save_pretrained(run.final)
    torch.testing.assert_close(eager.logprobs(model_of(run), TEXT), eager.logprobs(model, TEXT))

    def score(scored):
        """Compute in float32, so that only the rounding of the weights shows."""
        set_compute_dtype(torch.nn.Module.float(scored), torch.float32)
        return eager.logprobs(scored, TEXT).mean().item()

    with model.disable_adapter():
        start = score(model)
    update = score(model) - start
    for dtype in "float32", "bfloat16":
        assert main(["export", "run", dtype, "--dtype", dtype]) == 0
        assert (exported := model_of(dtype)).dtype == getattr(torch, dtype)
        assert (score(exported) - start) / update == pytest.approx(1, abs=0.1)
    rounded_to_nearest = AutoModelForCausalLM.from_pretrained("float32", dtype=torch.bfloat16)
    assert (score(rounded_to_nearest) - start) / update < 0.8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_unbiased_and_leaves_a_half_precision_number_as_it_is(dtype):
    gap, exact = torch.finfo(dtype).eps, torch.randn(1000).to(dtype)
    numbers = rounded(torch.full((32, 1000), -1 - gap / 4), dtype, seed=0).double()
    assert set(numbers.unique().tolist()) == {-1, -1 - gap}
    assert numbers.mean().item() == pytest.approx(-1 - gap / 4, abs=gap / 100)
    assert rounded(exact.float(), dtype, seed=0).equal(exact)


def legacy(folder, **options):
    lora = LoraConfig(task_type="CAUSAL_LM")
    return AutoModelForCausalLMWithValueHead.from_pretrained(
        folder, peft_config=lora, torch_dtype=torch.bfloat16, **options
    ).pretrained_model


def stored_in_4_bits(folder):
    config = BitsAndBytesConfig(load_in_4bit=True)
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).save_pretrained("quantised")
    tiny.toy_tokenizer().save_pretrained("quantised")
    return ModelSource.open("quantised").load("bfloat16", CPU)


@pytest.mark.parametrize(
    ("load", "dtype"),
    [
        (lambda folder: ModelSource.open(folder).load("bfloat16", CPU, in_4bit=True), torch.bfloat16),
        (lambda folder: ModelSource.open(folder).load("float32", CPU, in_4bit=True), torch.float32),
        (stored_in_4_bits, torch.bfloat16),
        (lambda folder: legacy(folder, load_in_4bit=True), torch.bfloat16),
        (
            lambda folder: legacy(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True)),
            torch.bfloat16,
        ),
        (
            lambda folder: legacy(folder, load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32),
            torch.float32,
        ),
    ],
)
def test_4_bit_layers_compute_in_the_chosen_type(toy_model, monkeypatch, load, dtype):
    seen, original = set(), bitsandbytes.matmul_4bit
    monkeypatch.setattr(
        bitsandbytes, "matmul_4bit", lambda x, *a, **k: seen.add(x.dtype) or original(x, *a, **k)
    )
    Policy(load(toy_model))
    assert seen == {dtype}
