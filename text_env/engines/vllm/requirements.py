"""What a vLLM server must have been started with, and the command that starts it so."""

import shlex
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from ...errors import TextEnvError, warn
from ..engine import SamplingParams
from .probe import probe_prompt
from .server import CompletionRequest, Server, Unavailable

_LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # These are the values that vLLM accepts.
_OWN_GPU_SHARE, _SHARED_GPU_SHARE = 0.9, 0.3  # Without a limit, vLLM takes all of a GPU's memory.


@dataclass(frozen=True)
class Requirements:
    model: str
    lora_rank: int | None
    """The rank of the adapters that the server will get, if it gets any."""
    trains_all_weights: bool
    sampling: SamplingParams | None
    """The sampling whose log-probabilities the run trains on. An evaluation has none."""
    max_length: int | None
    vocabulary: int
    lora_flags: tuple[str, ...] = ()
    """What the server needs in order to apply every part of those adapters."""
    is_on_gpu: bool = False
    """Whether this process has the model on a GPU, which a server on this machine would use too."""

    @property
    def logprobs_mode(self) -> str | None:
        """Ours are taken after temperature and before top-k and top-p. None means that any mode will do."""
        if (sampling := self.sampling) is None:
            return None
        if sampling.top_k or sampling.top_p < 1:
            return "raw_logprobs"
        return None if sampling.temperature == 1 else "processed_logprobs"

    def command(self, url: str) -> str:
        words = ["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"] * bool(self.lora_rank)
        words += ["VLLM_SERVER_DEV_MODE=1"] * self.trains_all_weights
        words += ["vllm", "serve", shlex.quote(self.model)]
        address = urlsplit(url)
        words += ["--host", shlex.quote(str(address.hostname)), "--port", str(address.port or 8000)]
        words += ["--generation-config vllm", f"--logprobs-mode {self.logprobs_mode or 'processed_logprobs'}"]
        is_here = address.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname())
        share = _SHARED_GPU_SHARE if self.is_on_gpu and is_here else _OWN_GPU_SHARE
        words += [f"--gpu-memory-utilization {share}"]
        if rank := self.lora_rank:
            words += [f"--enable-lora --max-lora-rank {next((r for r in _LORA_RANKS if r >= rank), rank)}"]
            words += self.lora_flags
        return " ".join(words + [f"--max-model-len {self.max_length}"] * bool(self.max_length))

    def check(self, server: Server) -> int:
        """Wait for the server, and raise if it lacks something. Return the longest context that it takes."""
        try:
            server.base_model()
        except Unavailable:
            warn(
                f"{server.name} does not answer yet. This waits for up to {server.timeout:g} seconds. "
                f"To start the server:\n  {self.command(server.url)}"
            )
        card = server.patiently(server.base_model)
        server.patiently(server.resume)  # A run that was killed during a reload has left it paused.
        if fault := server.patiently(lambda: self._fault(server, card["id"], card["max_model_len"])):
            raise TextEnvError(f"{server.name} {fault}.")
        return int(card["max_model_len"])

    def _fault(self, server: Server, served_name: str, window: int) -> str | None:
        if window < (self.max_length or 0):
            return f"takes contexts of {window} tokens, but max_length is {self.max_length}"
        if self.lora_rank and not server.has_route("/v1/load_lora_adapter"):
            return "does not accept LoRA adapters while it runs"
        if self.trains_all_weights and not server.has_route("/collective_rpc"):
            return "cannot reload its weights, which training all of them needs"
        if needed := self.logprobs_mode:
            # After a top-k of 1, each token has the probability 1.
            prompt = probe_prompt(self.vocabulary, window)[:8]
            tokens = server.complete(CompletionRequest(served_name, prompt, 2, SamplingParams(top_k=1)))
            if all(abs(logprob) < 1e-6 for _, logprob in tokens) != (needed == "processed_logprobs"):
                return f"does not return {needed}, which these sampling settings need"
        return None
