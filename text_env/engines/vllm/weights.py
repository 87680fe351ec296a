"""Gets a policy's weights to vLLM servers, and to a server that has lost them."""

import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from peft import PeftModel

from ...config.seeds import keyed_seed
from ...errors import TextEnvError
from ...models.loading.source import without_progress_bars
from ...models.policy import Policy
from .adapter_parts import fused_expert_layers
from .probe import Verified, ask, difference
from .server import NotFound, Server, Unavailable

_MARK = "text-env-"
_RELOAD_SECONDS = 3600.0
_CACHE_RESETS = 50


@dataclass(frozen=True)
class Weights:
    """One version of a policy. This class stands for the model that the server was started with."""

    def load(self, server: Server) -> str:
        """Give the server these weights, and return the model name that requests must use."""
        card = server.base_model()
        if (_version_on(server) or "").startswith(_MARK):  # An earlier run has left its own weights there.
            _reload(server, card["root"], "default")
        return str(card["id"])

    def restore(self, server: Server) -> None:
        """Load the weights again after a restart. Several processes may do this at once."""
        self.load(server)

    def is_on(self, server: Server, model: str, verified: Verified) -> bool:
        """Return False if a server that answers for `model` has gone back to other weights."""
        return True

    def unload(self, server: Server) -> None:
        """Free what the server holds for this version."""


@dataclass(frozen=True)
class Adapter(Weights):
    """Each version has a new name and path. vLLM keys its prefix cache by them."""

    path: str
    version: str
    has_fused_experts: bool

    @classmethod
    def of(cls, policy: Policy, path: str, version: str) -> "Adapter":
        return cls(path, version, bool(fused_expert_layers(policy.model)))

    def load(self, server: Server) -> str:
        super().load(server)
        layout = {"is_3d_lora_weight": True} if self.has_fused_experts else {}
        try:
            server.post("/v1/load_lora_adapter", {"lora_name": self.version, "lora_path": self.path} | layout)
        except TextEnvError as error:
            # After a restart, several processes may send the adapter.
            if all(card["id"] != self.version for card in server.get("/v1/models")["data"]):
                raise TextEnvError(f"{error} The server must be able to read {self.path}.") from None
        return self.version

    def unload(self, server: Server) -> None:
        with suppress(TextEnvError, Unavailable, RuntimeError):  # The client may be closed already.
            server.post("/v1/unload_lora_adapter", {"lora_name": self.version}, timeout=5)


@dataclass(frozen=True)
class FullWeights(Weights):
    path: str
    version: str

    def load(self, server: Server) -> str:
        _reload(server, self.path, self.version)
        return str(server.base_model()["id"])

    def restore(self, server: Server) -> None:
        is_ours = self.version in self.path  # Only a training run has several processes.
        with FileLock(Path(self.path, f"{keyed_seed(server.url)}.lock")) if is_ours else nullcontext():
            if _version_on(server) != self.version:
                self.load(server)

    def is_on(self, server: Server, model: str, verified: Verified) -> bool:
        if (version := _version_on(server)) is not None:
            return version == self.version
        return difference(ask(server, model, verified.prompt), verified.answer) <= verified.limit


def new_version() -> str:
    return f"{_MARK}{uuid.uuid4().hex[:12]}"


class WeightFiles:
    """Writes each version of a policy to a new hidden folder in `parent`, which the servers must see."""

    def __init__(self, parent: Path) -> None:
        self.parent = parent
        self._delete: Callable[[], object] = lambda: None

    def write(self, policy: Policy) -> Weights:
        self.close()
        version = new_version()
        folder = self.parent.resolve() / f".{version}.partial"
        self._delete = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with without_progress_bars():
            policy.save_model(folder)
        for file in folder.iterdir():  # safetensors makes its files private.
            file.chmod(folder.stat().st_mode & 0o666)
        if isinstance(policy.model, PeftModel):
            return Adapter.of(policy, str(folder), version)
        return FullWeights(str(folder), version)

    def close(self) -> None:
        """Delete the latest version."""
        self._delete()


def _version_on(server: Server) -> str | None:
    """Return the label of the server's weights, or None if it keeps no label."""
    try:
        return str(server.get("/weight_info")["weight_version"])
    except NotFound:
        return None


@contextmanager
def _paused(server: Server) -> Iterator[None]:
    """vLLM's cache may fill the GPU. A reload can borrow that memory only while the server is paused."""
    with suppress(NotFound):
        server.post("/pause")
    try:
        yield
    except BaseException:
        with suppress(TextEnvError, Unavailable, RuntimeError):  # The client may be closed already.
            server.resume()
        raise
    server.resume()


def _reload(server: Server, path: str, version: str) -> None:
    with _paused(server):
        _replace_weights(server, path, version)


def _replace_weights(server: Server, path: str, version: str) -> None:
    body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
    try:
        server.post("/collective_rpc", body, timeout=max(_RELOAD_SECONDS, server.timeout))
    except TextEnvError as error:
        raise TextEnvError(f"{error} The server must be able to read {path}.") from None
    # The reset is refused while a request is running, such as one that has just been given up.
    for _ in range(_CACHE_RESETS):
        if "false" not in server.post("/reset_prefix_cache"):
            break
        time.sleep(0.1)
    else:
        raise TextEnvError(
            f"{server.name} cannot reset its stale prefix cache, as another client is using it."
        )
    with suppress(NotFound):
        server.post("/update_weight_version", {"new_version": version})
