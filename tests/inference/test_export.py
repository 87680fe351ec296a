"""An export is its base model's folder with new weights."""

import base64
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

from tests import chat, tiny
from tests.programs import ask
from tests.serving import serving
from text_env import Task, TextEnvError, export, train
from text_env.cli.main import main
from text_env.inference.exporting.published import editing
from text_env.inference.stored import StoredTask

pytestmark = pytest.mark.usefixtures("in_tmp")
QUICK = {"max_steps": 1, "batch_size": 2, "max_new_tokens": 2, "eval_episodes": 0, "learning_rate": 0.01}


def trained(model, output_dir="run", **settings):
    task = Task(data=[{"question": f"Say {n}."} for n in range(9)], reward=lambda e, _: len(e.turns[0].text))
    return train(task, model=str(model), output_dir=output_dir, **QUICK | settings)


def weights_in(folder):
    return {
        name: (file.name, w)
        for file in Path(folder).glob("model*.safetensors")
        for name, w in load_file(file).items()
    }


def published(architecture="llama", dtype=torch.bfloat16, **options):
    """Save a model with what transformers itself would drop or rewrite."""
    tokenizer = chat.tokenizer("qwen2_5")
    tiny.model(architecture, len(tokenizer), **options).to(dtype).save_pretrained(
        "base", max_shard_size="30KB"
    )
    tokenizer.save_pretrained("base")
    GenerationConfig(do_sample=True, repetition_penalty=1.1, top_k=20).save_pretrained("base")
    Path("base/tokenizer.model").write_bytes(b"pieces")
    Path("base/LICENSE").write_text("Free.")
    Path("base/notes.txt").write_text("Private.")
    with editing(Path("base/config.json")) as config:
        config["torch_dtype"] = config.pop("dtype")
    last = max(Path("base").glob("*.safetensors"))
    save_file(load_file(last) | {"mtp.fc.weight": torch.ones(2, 2, dtype=dtype)}, last, {"format": "pt"})
    return "base"


@pytest.mark.parametrize(
    ("architecture", "dtype", "use_peft"),
    [("llama", torch.bfloat16, True), ("mixtral", torch.float32, False), ("gpt2", torch.float16, False)],
)
@pytest.mark.long
def test_only_the_weights_the_template_and_the_sampling_change(architecture, dtype, use_peft):
    first = trained(published(architecture, dtype), "first", use_peft=use_peft)
    out = export(trained(first.final, use_peft=use_peft, temperature=0.5), "out")
    for name in "config.json", "tokenizer.json", "tokenizer.model", "LICENSE":
        assert (out / name).read_bytes() == Path("base", name).read_bytes()
    assert not (out / "notes.txt").exists()
    before, after = weights_in("base"), weights_in(out)
    assert {n: (f, w.shape, w.dtype) for n, (f, w) in after.items()} == {
        n: (f, w.shape, dtype) for n, (f, w) in before.items()
    }
    assert after["mtp.fc.weight"][1].eq(1).all()
    ids, models = torch.tensor([[1, 2, 3]]), ("base", "run/final", out)
    start, exact, actual = (
        AutoModelForCausalLM.from_pretrained(m, dtype=torch.float32)(ids).logits for m in models
    )
    assert (actual - exact).norm() < 0.2 * (start - exact).norm()
    sampling = GenerationConfig.from_pretrained(out)
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.5, 0, 1)
    assert chat.tokenizer("qwen2_5").convert_tokens_to_ids("<|im_end|>") in sampling.eos_token_id
    assert "PARAMETER temperature 0.5" in (out / "Modelfile").read_text()
    assert json.loads((out / "tokenizer_config.json").read_bytes())["chat_template"]


def test_a_fully_trained_model_is_exported_after_its_base_has_gone():
    run = trained(published(), use_peft=False)
    Path("base").rename("moved")
    torch.testing.assert_close(
        *({n: w for n, (_, w) in weights_in(f).items()} for f in (export(run, "out"), run.final))
    )


def test_a_plain_model_is_served_with_its_own_template():
    runner, task, _ = StoredTask.of_model(published(), None).load((), {})
    with serving(runner, task) as llm:
        reply = ask(llm, messages := [{"role": "user", "content": "Hi."}], max_tokens=1)
    prompt = chat.tokenizer("qwen2_5").apply_chat_template(messages, add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub, with one public repository."""
    repositories = {"me/open": {"private": False, "files": {}}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = "/".join(self.path.partition("?")[0].split("/")[3:5])
            self.answer(
                [] if "/tree/" in self.path else {"id": name, "private": repositories[name]["private"]}
            )

        def do_POST(self):
            body, parts = self.rfile.read(int(self.headers["content-length"])), self.path.split("/")
            if self.headers.get("authorization") != "Bearer hf_right":
                return self.answer({"error": "Invalid token"}, 401)
            if "create" in parts:
                name = f"me/{(fields := json.loads(body))['name']}"
                is_private = fields.get("private") or fields.get("visibility") == "private"
                repositories.setdefault(name, {"private": is_private, "files": {}})
                return self.answer({"url": f"{constants.ENDPOINT}/{name}"})
            if "preupload" in parts:
                regular = {"uploadMode": "regular", "shouldIgnore": False}
                return self.answer({"files": [file | regular for file in json.loads(body)["files"]]})
            if "commit" in parts:
                name, lines = "/".join(parts[3:5]), map(json.loads, body.splitlines())
                files = [line["value"] for line in lines if line["key"] == "file"]
                repositories[name]["files"] |= {
                    file["path"]: base64.b64decode(file["content"]) for file in files
                }
                return self.answer({"commitUrl": f"{constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"})
            return self.answer({})

        def answer(self, value, status=200):
            self.send_response(status)
            self.send_header("content-length", str(len(body := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_right")
        yield repositories
        server.shutdown()


@pytest.mark.long
def test_an_upload_is_private_unless_the_user_says_otherwise(hub, monkeypatch):
    run = trained(published())
    assert main(["export", "run", "mine", "--push_to_hub"]) == 0
    assert hub["me/mine"] == {
        "private": True,
        "files": {f.name: f.read_bytes() for f in Path("mine").iterdir()},
    }
    with pytest.raises(TextEnvError, match="exists and is public"):
        export(run, "open", push_to_hub=True)
    assert not hub["me/open"]["files"]
    assert (
        main(
            [
                "export",
                "run",
                "other",
                "--push_to_hub",
                "--hub_model_id",
                "me/open",
                "--hub_private_repo",
                "false",
            ]
        )
        == 0
    )
    assert "config.json" in hub["me/open"]["files"]
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(TextEnvError, match="hf auth login"):
        export(run, "refused", push_to_hub=True)
    assert not Path("refused").exists()
