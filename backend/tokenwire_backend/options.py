"""The backend's flags. This module imports no torch, so that `--help` and flag errors are quick."""

from dataclasses import dataclass
from typing import Any, Literal

from tokenwire._common.flags import flag
from tokenwire._common.service_options import ServiceOptions

ModelImpl = Literal["auto", "native", "transformers"]


@dataclass(frozen=True)
class EngineOptions:
    """What is loaded and how it runs."""

    model: str = flag("", "A hub name, a folder, a GGUF file or REPO:Q4_K_M", metavar="MODEL")
    revision: str | None = flag(None, "A branch, tag or commit of a hub model")
    tokenizer: str | None = flag(None, "Take the tokenizer and chat template from this model", metavar="MODEL")
    tokenizer_revision: str | None = flag(None, "A branch, tag or commit to take the tokenizer from")
    skip_tokenizer_init: bool = flag(False, "Serve a model that has no tokenizer, for token ids alone")
    hf_overrides: dict[str, Any] | None = flag(None, "Settings that replace those of config.json")
    pooler_config: dict[str, Any] | None = flag(
        None, 'How to pool embeddings: {"pooling_type": "MEAN", "normalize": true}', aliases=("override_pooler_config",)
    )
    language_model_only: bool = flag(False, "Serve a multimodal checkpoint for text, without its vision tower")
    mm_processor_kwargs: dict[str, Any] | None = flag(None, "Settings of the image processor")
    mm_processor_cache_gb: float = flag(1.0, "Host memory for encoded images. Requests may hold as much again", low=0)
    load_format: Literal["auto", "dummy"] = flag(
        "auto", "dummy reads no weights and makes random ones, to measure speed"
    )
    model_impl: ModelImpl = flag("auto", "Whose model code runs; auto takes transformers' where we have none")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = flag(
        "auto", "The type of the weights and the cache; auto follows the checkpoint"
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = flag(
        "auto", "The type of the cache; auto follows --dtype, and fp8 takes one byte a number"
    )
    quantization: str | None = flag(
        None,
        "int8 or fp8 quantizes float weights as they load. A quantized checkpoint needs no flag",
        metavar="METHOD",
        unset=("None",),
    )
    lora_modules: tuple[str, ...] = flag((), "PEFT adapters, chosen by a request's model", metavar="NAME=PATH")
    enable_lora: bool = flag(False, "Keep room for adapters that the admin API loads")
    max_loras: int | None = flag(
        None,
        "Slots for adapters on the device, which others are paged into; by default one for each, or 4",
        low=1,
        high=1024,
    )
    max_lora_rank: int | None = flag(
        None, "Refuse an adapter of a higher rank; for those that come later, 16 by default", low=1, high=1024
    )
    enable_admin_api: bool = flag(False, "Let clients load adapters and weights from this machine's disk")
    device: Literal["auto", "cpu", "cuda"] = flag("auto", "Where to run; auto takes a GPU if there is one")
    kernels: Literal["auto", "cpu", "triton", "reference"] = flag("auto", "The kernel set; only auto may fall back")
    threads: int | None = flag(None, "CPU threads for each rank; by default the cores that it may use", low=1)
    cpu_arithmetic: Literal["auto", "float32"] = flag(
        "auto", "auto multiplies bf16 and quantized weights in bf16 and in integers, where the processor can"
    )
    fp8_arithmetic: bool = flag(True, "On sm_89 and later, round activations to FP8 where they meet FP8 weights")
    tensor_parallel_size: int = flag(1, "Split each layer over this many ranks", low=1)
    pipeline_parallel_size: int = flag(1, "Split the layers into this many stages, each with its own ranks", low=1)
    enable_expert_parallel: bool = flag(False, "Give each rank of a stage whole experts, not a slice of every one")
    deterministic: bool = flag(False, "On a GPU, give the same tokens whatever the batch, as the CPU kernels always do")
    enforce_eager: bool = flag(False, "Launch each op on its own: no CUDA graphs or recorded steps")
    max_model_len: int | None = flag(
        None,
        "The most tokens in a prompt and its reply; by default, or with auto, the model's, shrunk to fit the cache",
        low=2,
        unset=("auto", "-1"),
    )
    gpu_memory_utilization: float = flag(0.9, "The share of the device's memory that may be used", low=0.01, high=1)
    kv_cache_memory_bytes: int | None = flag(None, "The size of each rank's cache, in place of the default", low=1)
    num_gpu_blocks_override: int | None = flag(None, "The size of the cache in blocks, on any device", low=1)
    block_size: int = flag(16, "Tokens in a cache block: a power of two", low=1, high=256)
    max_num_seqs: int = flag(256, "The most sequences that run at once", low=1)
    max_num_batched_tokens: int | None = flag(
        None, "The most tokens in a step; by default 512 on a CPU and 4096 on a GPU", low=1
    )
    enable_prefix_caching: bool = flag(True, "Reuse the cached blocks of earlier requests with the same prefix")
    num_scheduler_steps: int = flag(1, "Admit new work and send output every N steps", low=1)
    num_speculative_tokens: int = flag(
        0, "Draft up to N tokens a step, by n-gram lookup or with --speculative-model", low=0, high=32
    )
    speculative_model: str | None = flag(
        None, "A small model with the same tokenizer that drafts tokens, up to 4 a step by default", metavar="MODEL"
    )
    speculative_model_revision: str | None = flag(None, "A branch, tag or commit of it", metavar="REVISION")
    speculative_model_quantization: str | None = flag(None, "--quantization for it", metavar="METHOD", unset=("None",))
    logits_processors: tuple[str, ...] = flag((), "Your own processors, for requests to name", metavar="MODULE:CLASS")
    in_process: bool = False  # it runs inside a user's program, as `LLM`

    @property
    def world_size(self) -> int:
        """The ranks of one backend."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def max_drafts(self) -> int:
        return self.num_speculative_tokens or (4 if self.speculative_model else 0)


@dataclass(frozen=True)
class BackendOptions(EngineOptions, ServiceOptions):
    """The engine, and the server around it."""

    data_parallel_size: int = flag(
        1, "For `serve`: start this many backends, each with the whole model", low=1, high=256
    )
    kv_offloading_size: float = flag(
        0.0, "Host memory for blocks that leave the device", metavar="GIB", low=0, unset=("None",)
    )
    kv_cache_dir: str | None = flag(
        None, "Keep blocks in this folder too, where they outlive the process", metavar="DIR"
    )
    kv_cache_dir_size: float = flag(32.0, "The most that the blocks in --kv-cache-dir take", metavar="GIB", low=0)
    kv_events_config: dict[str, Any] | None = flag(
        None, 'Publish cache events over ZeroMQ: {"enable_kv_cache_events": true, "endpoint": ..., "topic": ...}'
    )
    role: Literal["both", "prefill", "decode"] = flag(
        "both", "Its half of a deployment that splits prefill from decode"
    )
    kv_transfer: Literal["grpc", "nixl"] = flag("grpc", "What carries blocks between backends; nixl needs it on both")
    kv_transfer_host: str | None = flag(
        None, "The address that `serve` names in kv_transfer_params; by default its own", metavar="HOST"
    )
    max_waiting_requests: int = flag(4096, "Refuse work when this many sequences wait", low=0)
    stall_timeout: float = flag(120.0, "Fail the liveness probe when one step takes longer", metavar="SECONDS", low=0.1)
    grpc_port: int = flag(50052, "The port for frontends", metavar="PORT", low=0, high=65535)
    port: int = flag(8001, "The port for /health, /live and /metrics", metavar="PORT", low=0, high=65535)
    link_certfile: str | None = flag(None, "This side's certificate on the link to the other", metavar="FILE")
    link_keyfile: str | None = flag(None, "The key of --link-certfile", metavar="FILE")
    link_ca_certs: str | None = flag(None, "The authority that signs the other side's certificate", metavar="FILE")
    data_parallel_rank: int = 0
    """Set by `serve`: which of its backends this is. It is added to the ports for blocks and for cache events."""
    socket_dir: str | None = None
    """Set by `serve`: listen on grpc.sock and http.sock in this folder, and on no port."""
