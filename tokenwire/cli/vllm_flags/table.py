"""The decision on every flag of `vllm serve`, as of vLLM 0.36, and on older ones that guides still use.

rules.py explains the notation. To make a flag real, declare it in an options class: its row then no longer applies.
docs/moving-from-vllm.md shows this table, and `make docs` brings it up to date.
"""

from tokenwire.cli.vllm_flags import translators
from tokenwire.cli.vllm_flags.rules import Honoured, NotNeeded, RefusedFlag, Rule, Translated, Widened
from tokenwire.cli.vllm_flags.translators import same_as

SHORT_FORMS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "-O": "--optimization-level",
}

_HONOURED: tuple[Rule, ...] = (
    Honoured(
        "as in vLLM",
        """--config --model --revision --tokenizer --tokenizer-revision --hf-token --download-dir --hf-overrides --dtype
        --quantization --max-model-len --pooler-config --override-pooler-config --max-lora-rank --device --enforce-eager
        --tensor-parallel-size --gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override --block-size
        --max-num-seqs --max-num-batched-tokens --enable-prefix-caching --num-scheduler-steps --num-speculative-tokens
        --logits-processors --seed --served-model-name --chat-template --default-chat-template-kwargs --max-logprobs
        --generation-config --override-generation-config --enable-auto-tool-choice --tool-call-parser --reasoning-parser
        --host --port --grpc-port --root-path --api-key --allow-credentials --ssl-certfile --ssl-keyfile --ssl-ca-certs
        --ssl-cert-reqs --enable-ssl-refresh --enable-force-include-usage --return-tokens-as-token-ids
        --enable-log-requests --disable-log-requests --max-log-len --otlp-traces-endpoint
        --enable-per-request-metrics --enable-prompt-token-ids --enable-lora --max-loras
        --speculative-model-quantization --language-model-only --allowed-media-domains --mm-processor-kwargs
        --mm-processor-cache-gb --reasoning-effort-map --max-tokenize-tokens --pipeline-parallel-size
        --data-parallel-size --enable-expert-parallel --kv-offloading-size --kv-events-config""",
    ),
    Honoured("for a model with no tokenizer; one that has a tokenizer still takes text", "--skip-tokenizer-init"),
    Widened("NAME=PATH, or JSON with a name and a path", "--lora-modules", translators.lora_modules),
    Widened("a JSON list, or words", "--allowed-origins --allowed-methods --allowed-headers", translators.json_list),
    Widened(
        "dummy; the name of another loader of the same weights means auto", "--load-format", translators.load_format
    ),
    Widened("fp8, which fp8_e5m2 also means; a 16-bit type means auto", "--kv-cache-dtype", translators.cache_dtype),
    Widened("auto or transformers; vllm means native", "--model-impl", translators.model_impl),
    Widened("any of Python's levels", "--log-level", translators.log_level),
    Translated("as --shutdown-grace", "--shutdown-timeout=", same_as("shutdown_grace")),
    Translated("as --workers", "--api-server-count=", same_as("workers")),
    Translated("as --max-concurrent-requests", "--max-num-queued-reqs=", same_as("max_concurrent_requests")),
    Translated("as --gpu-memory-utilization", "--device-memory-utilization=", same_as("gpu_memory_utilization")),
    Translated("as --num-speculative-tokens", "--spec-tokens=", same_as("num_speculative_tokens")),
    Translated(
        "its kv_role as --role, and OffloadingConnector as --kv-offloading-size and --kv-cache-dir",
        "--kv-transfer-config=",
        translators.kv_transfer_config,
    ),
    Translated("as --speculative-model", "--spec-model=", translators.spec_model),
    Widened(
        "[ngram], or an EAGLE, MTP or Medusa head, means no model", "--speculative-model", translators.draft_model_name
    ),
    Translated("as --max-images, for its count of images", "--limit-mm-per-prompt=", translators.media_limits),
    Translated(
        "with a note, since the checkpoint decides the tasks; reward and the like are refused",
        "--task= --runner= --convert=",
        translators.task,
    ),
    Translated("as rope_scaling in --hf-overrides", "--rope-scaling=", translators.rope_scaling),
    Translated("as rope_theta in --hf-overrides", "--rope-theta=", translators.rope_theta),
    Translated("as --log-level and --log-format", "--logging-config=", translators.logging_config),
    Translated(
        "for the methods ngram and draft_model; another method is left out, with a note",
        "--speculative-config=",
        translators.speculative_config,
    ),
    Translated(
        "with a note for video and audio; a setting for images is refused",
        "--media-io-kwargs=",
        translators.media_io_kwargs,
    ),
    Translated(
        "as --reasoning-parser for that key; a setting that would change replies is refused",
        "--structured-outputs-config=",
        translators.structured_outputs_config,
    ),
)

_NOT_NEEDED: tuple[Rule, ...] = (
    # The model and its files
    NotNeeded("no code from a checkpoint is ever run", "--trust-remote-code --code-revision="),
    NotNeeded(
        "the config, the tokenizer and the chat template come from the model's Hugging Face files",
        "--tokenizer-mode= --config-format=",
    ),
    NotNeeded(
        "the loader fetches only the files that it needs, and has no settings",
        """--safetensors-load-strategy= --safetensors-prefetch-num-threads= --safetensors-prefetch-block-size=
        --model-loader-extra-config= --ignore-patterns=... --use-tqdm-on-load --release-weight-page-cache
        --pt-load-map-location= --shuffle-safetensors-files --max-parallel-loading-workers= --model-share-config=
        --allow-deprecated-quantization""",
    ),
    NotNeeded(
        "every loaded adapter stays in host memory, and runs in the model's own type and layout",
        """--max-cpu-loras= --max-expert-lora-rank= --lora-dtype= --fully-sharded-loras
        --lora-split-k-reduction= --specialize-active-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
        --enable-lora-embedding-modules --max-lora-cls-labels= --lora-extra-vocab-size= --enable-lora-bias""",
    ),
    NotNeeded(
        "it tunes vLLM's kernels or cache for Mamba and DeltaNet layers; ours have no settings",
        """--mamba-backend= --mamba-ssu-algorithm= --mamba-prefill-backend= --enable-mamba-cache-stochastic-rounding
        --mamba-cache-philox-rounds= --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-block-size=
        --mamba-cache-mode= --enable-mamba-shared-prefix-checkpoint --replayssm-buffer-len= --use-replayssm
        --gdn-prefill-backend=""",
    ),
    NotNeeded(
        "it tunes vLLM's own code for one kind of model",
        """--kda-prefill-backend= --kda-decode-backend= --sparse-indexer-topk-backend= --kv-sharing-fast-prefill
        --swa-bounded-replay --enable-hc-sp --engram-config= --diffusion-config= --cohere-is-reasoning-model
        --cohere-format= --enable-flash-late-interaction""",
    ),
    # Images
    NotNeeded(
        "it tunes how vLLM encodes and caches images; see --mm-processor-kwargs and --mm-processor-cache-gb",
        """--mm-processor-cache-type= --mm-processor-device= --disable-mm-preprocessor-cache --mm-hasher-algorithm=
        --mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name= --mm-encoder-tp-mode= --mm-encoder-attn-backend=
        --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path= --mm-encoder-fp8-scale-save-path=
        --mm-encoder-fp8-scale-save-margin= --mm-encoder-fp8-scale-save-every-wrap --skip-mm-profiling --mm-tensor-ipc=
        --mm-ipc-gpu-memory-gb= --mm-device-do-normalize --mm-tensor-refs-config= --disable-chunked-mm-input
        --encoder-cache-size= --enable-shm-tensor-arena --ec-events-config= --ec-manager-config=""",
    ),
    NotNeeded("an image always keeps its place among a message's parts", "--interleave-mm-strings"),
    NotNeeded("local files are never read; send an image as a data URL", "--allowed-local-media-path="),
    NotNeeded("a request can never change how images are read", "--trust-request-mm-kwargs"),
    NotNeeded(
        "a request with video, audio or embeddings as input is refused",
        "--video-pruning-rate= --video-pruning-method= --enable-mm-embeds --enable-prompt-embeds",
    ),
    # Speed and memory
    NotNeeded(
        "it tunes vLLM's compiler or kernels; see --kernels and --enforce-eager",
        """--compilation-config= --optimization-level= --performance-mode= --cudagraph-capture-sizes=...
        --cuda-graph-sizes=... --max-cudagraph-capture-size= --max-seq-len-to-capture= --max-context-len-to-capture=
        --attention-backend= --attention-config= --kernel-config= --moe-backend= --linear-backend= --ir-op-priority=
        --enable-flashinfer-autotune --monokernel --disable-cascade-attn --use-fp64-gumbel --additional-config=
        --jit-monitor-mode= --jit-monitor-verbose --enable-cumem-allocator --disable-custom-all-reduce
        --enable-batch-sharded-sampling""",
    ),
    NotNeeded(
        "a long prompt always runs in chunks of --max-num-batched-tokens, which changes only timing",
        """--enable-chunked-prefill --long-prefill-token-threshold= --long-prefill-token-threshold-adaptive
        --max-num-partial-prefills= --max-long-partial-prefills= --prefill-schedule-interval=""",
    ),
    NotNeeded("requests run in order of their priority, then of arrival", "--scheduling-policy="),
    NotNeeded(
        "it tunes vLLM's scheduler; see --max-num-seqs, --max-num-batched-tokens and --max-waiting-requests",
        """--async-scheduling --async-scheduling-depth= --disable-async-output-proc --max-num-scheduled-tokens=
        --max-num-active-seqs= --max-num-queued-tokens= --scheduler-reserve-full-isl --watermark= --enable-prefill-hold
        --prefill-hold-ttft-weight= --prefill-hold-max-wait= --cache-aware-admission-window=
        --cache-aware-admission-threshold= --scheduler-delay-factor= --use-v2-block-manager --num-lookahead-slots=""",
    ),
    NotNeeded(
        "tokens are sent as they are made; --num-scheduler-steps sends them in groups",
        "--stream-interval= --multi-step-stream-outputs",
    ),
    NotNeeded(
        "it tunes vLLM's cache; ours is allocated once, and knows a block by its SHA-256",
        """--prefix-caching-hash-algo= --prefix-cache-retention-interval= --prefix-match-unit=
        --enable-extensible-kv-cache --disable-hybrid-kv-cache-manager""",
    ),
    NotNeeded("an fp8 cache has fixed scales, so that a reply never depends on earlier ones", "--calculate-kv-scales"),
    NotNeeded(
        "blocks that leave the device go to --kv-offloading-size and --kv-cache-dir, or are computed again",
        """--swap-space= --preemption-mode= --kv-offloading-backend= --max-num-inflight-kv-loads=
        --max-async-kv-loads-per-step=""",
    ),
    NotNeeded(
        "all weights stay on the device, and start-up says if they do not fit",
        """--cpu-offload-gb= --cpu-offload-params=... --offload-backend= --offload-group-size= --offload-num-in-group=
        --offload-prefetch-step= --offload-params=...""",
    ),
    NotNeeded(
        "drafts come from --speculative-model or else from n-gram lookup, and their number tunes itself",
        """--spec-method= --ngram-prompt-lookup-max= --ngram-prompt-lookup-min=
        --speculative-draft-tensor-parallel-size= --speculative-max-model-len= --speculative-disable-by-batch-size=
        --speculative-disable-mqa-scorer""",
    ),
    # Several devices
    NotNeeded(
        "the ranks are processes on this machine, or those that torchrun started",
        """--distributed-executor-backend= --worker-use-ray --engine-use-ray --master-addr= --master-port=
        --distributed-timeout-seconds= --cpu-distributed-timeout-seconds= --ray-workers-use-nsight""",
    ),
    NotNeeded("run tokenwire under numactl to bind it", "--numa-bind --numa-bind-nodes=... --numa-bind-cpus=..."),
    NotNeeded(
        "experts stay on the ranks that loaded them, and their sums use the collective of tensor parallelism",
        """--enable-ep-weight-filter --all2all-backend= --all2all-timeout-seconds=
        --enable-eplb --eplb-config= --num-redundant-experts= --eplb-window-size= --eplb-step-interval=
        --eplb-log-balancedness --expert-placement-strategy= --enable-elastic-ep --elastic-ep-max-dp-size= --enable-dbo
        --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule=""",
    ),
    NotNeeded(
        "it tunes a kind of parallelism that is not used",
        """--decode-context-parallel-size= --dcp-comm-backend= --dcp-q-replicate --dcp-kv-cache-interleave-size=
        --cp-kv-cache-interleave-size= --pp-microbatch-min-tokens= --data-parallel-address= --data-parallel-rpc-port=
        --data-parallel-backend= --data-parallel-coordinator-startup-timeout-seconds= --data-parallel-hybrid-lb
        --data-parallel-external-lb --dp-sync-interval= --disable-nccl-for-dp-synchronization
        --data-parallel-supervisor-port= --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s=
        --dp-supervisor-probe-failure-threshold=""",
    ),
    NotNeeded(
        "a stream resumes on another backend by itself; see --failover-timeout and --stall-timeout",
        "--enable-fault-tolerance --fault-tolerance-config= --watchdog-config=",
    ),
    # The API
    NotNeeded(
        "the template shows whether it takes text or parts; `tokenwire template render` prints the prompt",
        "--chat-template-content-format=",
    ),
    NotNeeded("reasoning is always parsed; --reasoning-parser none turns that off", "--enable-reasoning"),
    NotNeeded("llguidance enforces every grammar", "--guided-decoding-backend= --guided-decoding-disable-fallback"),
    NotNeeded("replies always have it", "--enable-prompt-tokens-details --enable-request-id-headers"),
    NotNeeded("a request can never replace the chat template", "--trust-request-chat-template"),
    NotNeeded("a request can name only the processors of --logits-processors", "--logits-processor-pattern="),
    NotNeeded(
        "the routes and fields that it is for do not exist",
        """--enable-sleep-mode --sleep-mode-backend= --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names=...
        --enable-nccl-comm-suspend --weight-transfer-config= --profiler-config= --enable-scale-out
        --enable-trace-replay --disable-fastapi-docs
        --enable-offline-docs --endpoint-plugin-stop-timeout=
        --per-request-spec-decode-metrics= --fingerprint-mode= --fingerprint-value=
        --enable-prompt-adapter --max-prompt-adapters= --max-prompt-adapter-token=""",
    ),
    NotNeeded("/load is always served", "--enable-server-load-tracking"),
    NotNeeded("/tokenizer_info is always served", "--enable-tokenizer-info-endpoint"),
    NotNeeded(
        "an idle stream sends no comments, so a proxy's timeout must outlast the queue", "--sse-keep-alive-interval="
    ),
    NotNeeded(
        "the frontend is a process of its own; --workers adds more",
        """--renderer-num-workers= --disable-frontend-multiprocessing --tokenizer-pool-size= --tokenizer-pool-type=
        --tokenizer-pool-extra-config=""",
    ),
    NotNeeded(
        "headers have a fixed limit, and --max-request-bytes limits a body",
        "--h11-max-incomplete-event-size= --h11-max-header-count=",
    ),
    # Logs and metrics
    NotNeeded(
        "probes are never logged, and --disable-log-requests leaves out the line for each request",
        "--disable-uvicorn-access-log --disable-access-log-for-endpoints= --uvicorn-log-level=",
    ),
    NotNeeded("replies are never logged", "--enable-log-outputs --enable-log-deltas"),
    NotNeeded(
        "logs go to stderr, as --log-level and --log-format say",
        "--log-config-file= --log-error-stack --fail-on-environ-validation",
    ),
    NotNeeded(
        "statistics are never logged, and /metrics and traces have a fixed content",
        """--disable-log-stats --aggregate-engine-logging --enable-logging-iteration-details --kv-cache-metrics
        --kv-cache-metrics-sample= --custom-histogram-buckets= --cudagraph-metrics --enable-mfu-metrics
        --show-hidden-metrics-for-version= --collect-detailed-traces=... --enable-layerwise-nvtx-tracing""",
    ),
)

_REFUSED: tuple[Rule, ...] = (
    # The model
    RefusedFlag("only our own models and those of transformers run", "--model-class-overrides="),
    RefusedFlag("the config comes from the model itself; change it with --hf-overrides", "--hf-config-path="),
    RefusedFlag("the model's window is always applied; set --max-model-len to its size", "--disable-sliding-window"),
    RefusedFlag("a checkpoint's own settings apply, or those of --quantization", "--quantization-config="),
    RefusedFlag(
        "every layer caches in the type of --kv-cache-dtype, with fixed scales",
        "--kv-cache-dtype-skip-layers=... --quantization-param-path=",
    ),
    RefusedFlag(
        "an adapter is a LoRA, and is applied as its own config says",
        "--lora-target-modules=... --long-lora-scaling-factors=... --prompt-adapters=... --qlora-adapter-name-or-path=",
    ),
    RefusedFlag(
        "an adapter changes only the language model, and only for a request that names it",
        "--default-mm-loras= --enable-tower-connector-lora",
    ),
    # Several devices
    RefusedFlag(
        "a prompt is not split between ranks, so multiply --tensor-parallel-size by this number",
        "--prefill-context-parallel-size=1",
    ),
    RefusedFlag(
        "replicas on other machines need no ranks; start a `tokenwire backend` on each, and a `tokenwire frontend`",
        """--data-parallel-size-local=1 --data-parallel-rank=0 --data-parallel-start-rank=0
        --data-parallel-multi-port-external-lb --headless --headless-client-handshake-address=""",
    ),
    RefusedFlag("only torchrun joins machines; start `tokenwire backend` under it on each", "--nnodes=1 --node-rank=0"),
    RefusedFlag("ranks take the visible GPUs in order; choose those with CUDA_VISIBLE_DEVICES", "--device-ids="),
    RefusedFlag(
        "only prefill and decode are split between backends, with --role",
        "--ec-transfer-config= --mm-encoder-only --tokens-only --checkpoint-prepare-on-startup",
    ),
    # Replies
    RefusedFlag("logprobs are always the model's own, before any processor", "--logprobs-mode=raw_logprobs"),
    RefusedFlag(
        "no token is masked for all requests; send logit_bias, or write a processor for --logits-processors",
        "--masked-token-ids=...",
    ),
    RefusedFlag("no watermark is built in; write it as a processor for --logits-processors", "--watermark-config="),
    RefusedFlag(
        "replies cannot carry that; ask for logprobs or return_token_ids",
        "--enable-return-routed-experts --return-sampling-mask --aux-output-config=",
    ),
    RefusedFlag("a reply's role is always assistant", "--response-role=assistant"),
    RefusedFlag(
        "the prompt shows the tools that a request sends, so leave them out of such a request",
        "--exclude-tools-when-tool-choice-none",
    ),
    RefusedFlag("a tool is enforced where the request marks it strict or requires it", "--tool-strict-level=auto"),
    RefusedFlag("the server calls no tools; run them in the client", "--tool-server="),
    RefusedFlag(
        "disabled thinking sets the template's own switch; pass another template with --chat-template",
        "--anthropic-disabled-thinking-effort=auto",
    ),
    RefusedFlag("the markers of reasoning come from the template or from --reasoning-parser", "--reasoning-config="),
    RefusedFlag(
        "a schema is enforced as it is written, so put the restriction in the schema",
        "--guided-decoding-disable-any-whitespace --guided-decoding-disable-additional-properties",
    ),
    # Plug-ins and security
    RefusedFlag(
        "vLLM's plug-ins cannot run here; use a built-in parser or --logits-processors",
        """--tool-parser-plugin= --reasoning-parser-plugin= --io-processor-plugin= --scheduler-cls= --worker-cls=auto
        --worker-extension-cls=""",
    ),
    RefusedFlag("it may be what guards this server; use --api-key, or move it to a proxy", "--middleware="),
    RefusedFlag("the server would listen on TCP in its place; use --host 127.0.0.1 with --api-key", "--uds="),
    RefusedFlag("vLLM's gRPC protocol is not served; ours always is, on --grpc-port", "--grpc"),
    RefusedFlag("the ciphers cannot be chosen; end TLS at a proxy", "--ssl-ciphers="),
)

FLAG_RULES = (*_HONOURED, *_NOT_NEEDED, *_REFUSED)
