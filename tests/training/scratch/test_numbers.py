import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from text_env.cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp")
SCRATCH = "scratch --task hospital --task_args size=small --dialect request_call --output_dir m"


def test_a_quantity_is_one_token_whose_neighbours_are_about_as_likely():
    assert main([*SCRATCH.split(), "--quantities", "120"]) == 0
    tokenizer, model = AutoTokenizer.from_pretrained("m"), AutoModelForCausalLM.from_pretrained("m")
    assert [len(tokenizer.encode(text)) for text in ("7", "119", "120", "07")] == [1, 1, 3, 2]
    assert tokenizer.decode(tokenizer.encode(text := "é² 48,4800 -1.50\n007")) == text
    rows = model.lm_head.weight[[tokenizer.encode(str(number))[0] for number in range(120)]]
    # A state that favours 40 gives a single peak there.
    steps = (rows @ rows[40]).diff()
    assert torch.equal(steps[20:80] > 0, torch.arange(20, 80) < 40)


def test_too_many_quantities_are_refused(capsys):
    assert main([*SCRATCH.split(), "--quantities", "1000000"]) == 2
    assert "from 0 to 10,000" in capsys.readouterr().err
