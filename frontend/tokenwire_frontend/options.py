"""The frontend's flags."""

from dataclasses import dataclass

from tokenwire._common.flags import flag
from tokenwire._common.service_options import ServiceOptions
from tokenwire_frontend.prompt.limits import MAX_PROMPTS
from tokenwire_frontend.prompt.options import PromptOptions


@dataclass(frozen=True)
class RoutingOptions:
    """Where the backends are, and what to do when one is lost."""

    backend: tuple[str, ...] = flag((), "A backend; a DNS name stands for all its addresses", metavar="HOST:PORT")
    predictor_host: str | None = flag(None, "KServe's name for --backend; the port defaults to 80", metavar="HOST")
    discovery_interval: float = flag(5.0, "Seconds between DNS lookups", metavar="SECONDS", low=0.1)
    backend_timeout: float = flag(10.0, "A backend that is silent this long is lost", metavar="SECONDS", low=2)
    failover_timeout: float = flag(30.0, "How long a request waits for another backend", metavar="SECONDS", low=0)
    max_failovers: int = flag(5, "How many lost backends one request may outlive", low=0)
    split_prefill_tokens: int = flag(
        256, "A prompt of at least this many tokens goes to a prefill backend first", low=1
    )
    kv_peers: tuple[str, ...] = flag(
        (),
        "The servers that a request's kv_transfer_params may name; by default this machine",
        metavar="HOST|CIDR[:PORT]",
    )
    link_certfile: str | None = flag(None, "This side's certificate on the link to the other", metavar="FILE")
    link_keyfile: str | None = flag(None, "The key of --link-certfile", metavar="FILE")
    link_ca_certs: str | None = flag(None, "The authority that signs the other side's certificate", metavar="FILE")


@dataclass(frozen=True)
class FrontendOptions(RoutingOptions, PromptOptions, ServiceOptions):
    port: int = flag(8000, "The port for HTTP", metavar="PORT", aliases=("http_port",), low=0, high=65535)
    grpc_port: int = flag(50051, "The port for gRPC", metavar="PORT", low=0, high=65535)
    workers: int = flag(1, "Frontend processes that share the ports", low=1, high=256)
    model_name: str | None = flag(None, "KServe's name for --served-model-name", metavar="NAME")
    seed: int | None = flag(None, "Seeds the choice of seeds for requests that bring none")
    api_key: tuple[str, ...] = flag((), "Require one of these keys", metavar="KEY", secret=True)
    enable_admin_api: bool = flag(False, "Let clients load adapters and weights from the backends' disks")
    admin_api_key: tuple[str, ...] = flag((), "The keys for that, in place of --api-key", metavar="KEY", secret=True)
    ssl_certfile: str | None = flag(None, "Serve HTTP and gRPC over TLS with this certificate", metavar="FILE")
    ssl_keyfile: str | None = flag(None, "The key of --ssl-certfile", metavar="FILE")
    ssl_ca_certs: str | None = flag(None, "Require client certificates signed by this authority", metavar="FILE")
    ssl_cert_reqs: int | None = flag(
        None, "2 requires a client certificate, and 0 asks for none even with --ssl-ca-certs", low=0, high=2
    )
    enable_ssl_refresh: bool = flag(False, "Use the new TLS files when they change, with no restart")
    allowed_origins: tuple[str, ...] = flag((), "Origins whose pages may call the HTTP API, or *", metavar="ORIGIN")
    allowed_methods: tuple[str, ...] = flag((), "The methods that those pages may use; by default any", metavar="NAME")
    allowed_headers: tuple[str, ...] = flag((), "The headers that those pages may send; by default any", metavar="NAME")
    allow_credentials: bool = flag(False, "Let those pages send cookies")
    root_path: str = flag("", "A prefix that a proxy leaves before every path", metavar="PATH")
    enable_force_include_usage: bool = flag(False, "Put the usage so far in every chunk of an OpenAI stream")
    enable_per_request_metrics: bool = flag(False, "Put the request's timings in each reply that has one choice")
    return_tokens_as_token_ids: bool = flag(
        False, "Name tokens in logprobs as token_id:N, unless a request says not to"
    )
    max_request_bytes: int = flag(32 << 20, "The largest HTTP body or gRPC request", low=1024, high=2**31 - 1)
    max_prompts: int = flag(MAX_PROMPTS, "The most prompts or conversations in one request", low=1, high=MAX_PROMPTS)
    max_concurrent_requests: int = flag(8192, "Each worker refuses requests beyond this many in flight", low=1)
    max_concurrent_requests_per_key: int | None = flag(None, "The same, for each API key", low=1)
    max_tokens_per_minute_per_key: int | None = flag(
        None, "Each worker's limit on an API key's prompt and generated tokens", low=1
    )
    enable_log_requests: bool = flag(False, "Log each request's rendered prompt and settings")
    max_log_len: int | None = flag(None, "The most characters of a prompt that are logged", low=0)
    disable_log_requests: bool = flag(False, "Leave out the line that is logged when a request ends")
