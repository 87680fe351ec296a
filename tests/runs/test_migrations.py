import pytest
import yaml

from text_env.runs.migrations import read_config, upgraded_algorithm_state


def test_an_early_config_is_read_as_this_release_would_store_it_and_is_not_rewritten(tmp_path):
    stored = {"format_version": 1, "algorithm": "grpo", "loss_type": "cispo", "cliprange": 0.3}
    stored |= {"dtype": "auto", "use_peft": False, "wording": {"tasks": {"first": {"prompt": "Go."}}}}
    (file := tmp_path / "config.yaml").write_text(text := yaml.safe_dump(stored))
    assert read_config(file) == stored | {
        "dtype": "float32",
        "epsilon_high": 0.3,
        "kl_on_equal_groups": False,
        "constrain": "off",
        "critic_hidden_size": 0,
        "bf16_gradients": False,
        "torch_compile": False,
        "episodes_per_problem": 1,
        **dict.fromkeys(["history", "turn_gamma", "turn_lam", "batch_turns", "mini_batch_turns"]),
        "split_version": 1,
        "rules_version": 1,
        "wording": {"version": 1, "tasks": {"first": {"version": 1, "prompt": "Go."}}},
    }
    assert file.read_text() == text


@pytest.mark.parametrize(("algorithm", "expected"), [("ppo", {"stages": [1]}), ("custom:Mine", [1])])
def test_only_ppos_own_list_of_stages_is_upgraded(algorithm, expected):
    assert upgraded_algorithm_state([1], {"algorithm": algorithm}) == expected
