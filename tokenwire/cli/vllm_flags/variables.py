"""The decision on vLLM's environment variables. rules.py explains the notation."""

import re

from tokenwire.cli.vllm_flags import translators
from tokenwire.cli.vllm_flags.rules import Honoured, NotNeeded, RefusedFlag, Rule, Translated
from tokenwire.cli.vllm_flags.translators import same_as

# Matches NAME=VALUE for what Kubernetes sets in every pod beside a Service whose name starts with vllm.
SERVICE_LINK = re.compile(r"\w+_(SERVICE_HOST=|SERVICE_PORT\w*=|PORT_\d+_\w+=|PORT=\w+://)")

ANY_OTHER = NotNeeded("it is not read; most tune vLLM's own kernels, processes or logs", "VLLM_*=")

VARIABLE_RULES: tuple[Rule, ...] = (
    Honoured(
        "by the libraries that read them",
        "HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE HF_ENDPOINT CUDA_VISIBLE_DEVICES NCCL_*",
    ),
    Translated("as --api-key", "VLLM_API_KEY=", translators.one_api_key),
    Translated("as --log-level", "VLLM_LOGGING_LEVEL=", translators.logging_level),
    Translated("as --deterministic", "VLLM_BATCH_INVARIANT=", same_as("deterministic")),
    Translated("as --kv-cache-memory-bytes, in GiB", "VLLM_CPU_KVCACHE_SPACE=", translators.cache_gibibytes),
    Translated("as --max-request-bytes", "VLLM_HTTP_MAX_REQUEST_BODY_SIZE=", same_as("max_request_bytes")),
    Translated("as --max-n", "VLLM_MAX_N_SEQUENCES=", same_as("max_n")),
    Translated("as --max-prompts, up to 2048", "VLLM_MAX_COMPLETION_PROMPTS=", translators.prompt_limit),
    Translated("as --max-stop-strings", "VLLM_MAX_STOP_STRINGS=", same_as("max_stop_strings")),
    Translated("as --max-tokenize-tokens", "VLLM_MAX_TOKENIZE_TOKENS=", same_as("max_tokenize_tokens")),
    NotNeeded("no usage data is ever sent", "VLLM_NO_USAGE_STATS= VLLM_DO_NOT_TRACK= VLLM_USAGE_SOURCE="),
    NotNeeded("--threads sets the number of threads, and taskset their cores", "VLLM_CPU_OMP_THREADS_BIND="),
    NotNeeded(
        "--max-model-len cannot pass the model's positions; extend those with --hf-overrides",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=",
    ),
    NotNeeded(
        "--enable-admin-api turns on the routes that load adapters and weights",
        """VLLM_ALLOW_RUNTIME_LORA_UPDATING= VLLM_LORA_RESOLVER_CACHE_DIR= VLLM_LORA_RESOLVER_HF_REPO_LIST=
        VLLM_SERVER_DEV_MODE=""",
    ),
    NotNeeded(
        "a tool is enforced where the request marks it strict or requires it", "VLLM_ENFORCE_STRICT_TOOL_CALLING="
    ),
    NotNeeded("no request or reply is stored", "VLLM_ENABLE_RESPONSES_API_STORE="),
    NotNeeded("nothing from a request is ever unpickled", "VLLM_ALLOW_INSECURE_SERIALIZATION="),
    NotNeeded(
        "these sizes have fixed limits, and --max-request-bytes limits a whole request",
        """VLLM_MAX_STOP_TOKEN_IDS= VLLM_MAX_NUM_BAD_WORDS= VLLM_MAX_BAD_WORDS_TOTAL_TOKENS= VLLM_MAX_IMAGE_PIXELS=
        VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB= VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB=""",
    ),
    NotNeeded("a redirect is followed only to --allowed-media-domains", "VLLM_MEDIA_URL_ALLOW_REDIRECTS="),
    RefusedFlag(
        "the name would be fetched from Hugging Face, where it may be another model; download it and name its folder",
        "VLLM_USE_MODELSCOPE=0|false VLLM_MODEL_REDIRECT_PATH=",
    ),
    RefusedFlag(
        "a request must name a served model; add names with --served-model-name",
        "VLLM_SKIP_MODEL_NAME_VALIDATION=0|false",
    ),
    RefusedFlag(
        "the admin API loads any folder that a backend can read; guard it with --admin-api-key",
        "VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES=/",
    ),
    RefusedFlag("vLLM's plug-ins cannot run here", "VLLM_PLUGINS=lora_filesystem_resolver"),
    RefusedFlag("start a `tokenwire backend` for each replica", "VLLM_DP_SIZE=1"),
    ANY_OTHER,
)
