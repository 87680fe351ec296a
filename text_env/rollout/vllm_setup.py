"""Builds the engine for `--use_vllm` from the settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..config.groups import SamplingSettings, VLLMSettings
from ..engines.engine import SamplingParams
from ..engines.vllm.adapter_parts import optional_parts
from ..engines.vllm.engine import VLLMEngine
from ..engines.vllm.requirements import Requirements
from ..engines.vllm.server import Server
from ..engines.vllm.weights import Adapter, FullWeights, WeightFiles, Weights, new_version
from ..errors import TextEnvError
from ..models.distributed.processes import SINGLE_PROCESS, Processes
from ..models.loading.source import ModelSource
from ..models.policy import Policy


def weight_files(chosen: str | None, output_dir: str | None, run_folder: Path | None = None) -> WeightFiles:
    """Until the run's folder exists, the weights go to the nearest folder above it."""
    if chosen:
        return WeightFiles(Path(chosen).expanduser().resolve())
    folder = (run_folder or Path(output_dir or "runs")).resolve()
    return WeightFiles(next(filter(Path.is_dir, folder.parents if run_folder is None else [folder])))


def training_engine(
    policy: Policy,
    settings: VLLMSettings,
    sampling: SamplingSettings,
    max_length: int | None,
    files: WeightFiles,
    processes: Processes,
) -> VLLMEngine:
    params = SamplingParams(sampling.temperature, sampling.top_k, sampling.top_p)
    return _engine(policy, _servers(settings), params, max_length, files.write, processes)


def evaluation_engine(
    policy: Policy, source: ModelSource, settings: VLLMSettings, max_length: int | None
) -> VLLMEngine:
    """The servers read the model from its own folder. `policy` serves only to verify them."""
    servers = _servers(settings)

    def publish(_policy: Policy) -> Weights:
        if source.is_adapter:
            return Adapter.of(policy, source.name, new_version())
        # In half precision, a probe cannot tell a model from one that was trained a little further.
        fixed = [
            server for server in servers if not server.patiently(partial(server.has_route, "/collective_rpc"))
        ]
        if any(server.patiently(server.base_model)["root"] != source.name for server in servers):
            for server in fixed:
                raise TextEnvError(f"{server.name} does not serve {source.name}, and cannot reload weights.")
        elif fixed or not Path(source.name).is_dir():  # A folder may have changed since the server read it.
            return Weights()
        return FullWeights(source.name, new_version())

    return _engine(policy, servers, None, max_length, publish, SINGLE_PROCESS)


def _servers(settings: VLLMSettings) -> list[Server]:
    return [Server(url, settings.timeout) for url in settings.urls or ()]


def _engine(
    policy: Policy,
    servers: list[Server],
    trained_sampling: SamplingParams | None,
    max_length: int | None,
    publish: Callable[[Policy], Weights],
    processes: Processes,
) -> VLLMEngine:
    adapter = getattr(policy.model, "active_peft_config", None)
    requirements = Requirements(
        model=policy.base_name,
        lora_rank=adapter and max([adapter.r, *adapter.rank_pattern.values()]),
        trains_all_weights=adapter is None and trained_sampling is not None,
        sampling=trained_sampling,
        max_length=max_length and min(max_length, policy.window or max_length),
        vocabulary=policy.model.get_input_embeddings().weight.shape[0],
        lora_flags=tuple(part.flag for part in optional_parts(policy.model)),
        is_on_gpu=policy.model.device.type == "cuda",
    )
    return VLLMEngine(servers, requirements, publish, policy, processes)
