"""vLLM's command lines, as far as the options that they give. No server is started."""

import argparse
import os
import shlex
from pathlib import Path
from unittest import mock

import pytest

from tests.support import ROOT, shared_data
from tokenwire.cli import backend, frontend, main, serve, vllm_flags
from tokenwire.cli.command_line import ServerParser
from tokenwire.cli.vllm_flags.manual import with_current_tables
from tokenwire.cli.vllm_flags.rules import Honoured, NotNeeded, RefusedFlag, Widened
from tokenwire.cli.vllm_flags.table import FLAG_RULES, SHORT_FORMS
from tokenwire.errors import SetupError


@pytest.fixture(autouse=True)
def environ(monkeypatch):
    """An empty environment, and no change to this process's logging."""
    monkeypatch.setattr("tokenwire._common.logs.configure", lambda *_: None)
    with mock.patch.dict(os.environ, clear=True):
        yield os.environ


def parser_of(command):
    parser = ServerParser(prog=f"tokenwire {command.__name__.rpartition('.')[2]}")
    command.configure(parser)
    return parser


def read(line):
    """Both sides' options as one namespace, with the notes as text."""
    args = parser_of(serve).parse(shlex.split(line))
    front, back = serve.read_options(args)
    return argparse.Namespace(**vars(back) | vars(front), notes=[note.message for note in args.notes])


def test_every_flag_of_vllm_has_one_decision():
    decided = [setting.name for rule in FLAG_RULES for setting in rule.settings]
    assert len(decided) == len(set(decided))
    theirs = [line.split() for line in Path(__file__).with_name("vllm_flags.txt").read_text().splitlines()[1:]]
    assert {SHORT_FORMS.get(name, name) for names in theirs for name in names} <= set(decided)
    assert all(SHORT_FORMS[name] == names[0] for names in theirs for name in names if not name.startswith("--"))
    honoured = {each.name for rule in FLAG_RULES if isinstance(rule, Honoured | Widened) for each in rule.settings}
    assert honoured <= parser_of(serve)._option_string_actions.keys()


@pytest.mark.parametrize("kind", [NotNeeded, RefusedFlag])
def test_no_flag_is_left_out_in_silence(kind):
    parser = parser_of(serve)
    settings = [each for rule in FLAG_RULES if isinstance(rule, kind) for each in rule.settings]
    for setting in (each for each in settings if not vllm_flags.is_our_option(each)):
        args = parser.parse(["m", setting.name, *(["7"] if setting.takes is not None else [])])
        if kind is RefusedFlag:
            with pytest.raises(SetupError, match=f"^{setting.name} is refused: "):
                vllm_flags.translate(args)
        else:
            vllm_flags.translate(args)
            assert [note.field for note in args.notes] == [setting.name]


def test_the_manual_is_current():
    page = (ROOT / "docs/moving-from-vllm.md").read_text()
    assert page == with_current_tables(page), "run `make docs`"
    reference = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in map(vllm_flags.flag_name, vllm_flags.SIDES) if f"`{name}" not in reference] == []


def test_published_command_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text("async-scheduling: true\nno-enable-prefix-caching: true\nmax-model-len: 10240\n")
    lines = [each for each in shared_data("../cases/command-lines.txt").read_text().splitlines() if each[0] != "#"]
    assert len(lines) > 20
    for line in lines:
        assert read(line.removeprefix("vllm serve")).model in line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 --max_model_len=32k -q=int8", {"tensor_parallel_size": 2, "max_model_len": 32000, "notes": []}),
        ("--trust-remote-code -O3 -cc.mode=0 -pp 1 m --max-model-len -1", {"model": "m", "max_model_len": None}),
        ("m --tensor-parallel 2 --kv-cache-memory 1G", {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 2**30}),
        ("--served-model-name a b m", {"model": "m", "served_model_name": ("a", "b")}),
        ("--served-model-name a b --model_dir m", {"model": "m", "served_model_name": ("a", "b")}),
        ("--served-model-name a b --lora-modules c=d m", {"model": "m", "lora_modules": ("c=d",)}),
        ("m --shutdown-timeout 40 -asc 2", {"shutdown_grace": 40, "workers": 2, "notes": []}),
        ("m --shutdown-timeout 40 --shutdown-grace 3", {"shutdown_grace": 3}),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 5}'""", {"num_speculative_tokens": 5, "notes": []}),
        ("m --speculative_config.method ngram -sc.num_speculative_tokens=3", {"num_speculative_tokens": 3}),
        (
            """m -sc '{"model": "small", "num_speculative_tokens": 5}'""",
            {"speculative_model": "small", "num_speculative_tokens": 5, "notes": []},
        ),
        ("""m -sc '{"model": "org/small-eagle3", "num_speculative_tokens": 5}'""", {"num_speculative_tokens": 0}),
        ("""m --limit-mm-per-prompt '{"image": 3}'""", {"max_images": 3, "notes": []}),
        ("m --limit-mm-per-prompt 'image=0, video=2'", {"max_images": 0}),
        ("""m --limit-mm-per-prompt '{"image": {"count": 5, "width": 512}}'""", {"max_images": 5}),
        ("m --limit-mm-per-prompt.image 2 --media-io-kwargs.video.num_frames 8", {"max_images": 2}),
        ("m --limit-mm-per-prompt.video 0", {"max_images": 64}),
        ("m --limit-mm-per-prompt image=2 --max-images 9", {"max_images": 9}),
        ("m --task score --runner pooling --convert classify", {"model": "m"}),
        ("m --reasoning-effort-map.xhigh high", {"reasoning_effort_map": {"xhigh": "high"}, "notes": []}),
        ("m --max-tokenize-tokens 0", {"max_tokenize_tokens": None}),
        (
            """m --hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d 0.5 --hf-overrides.e+ x,y --hf-overrides.f=g""",
            {"hf_overrides": {"a": {"b": 1, "c_d": 0.5}, "e": ["x", "y"], "f": "g"}},
        ),
        (
            """m --rope-scaling '{"factor": 4}' --rope-theta 1e6 --hf-overrides.a 1""",
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "rope_theta": 1e6, "a": 1}},
        ),
        (
            """m --lora-modules a=b '{"name": "c", "path": "d=e", "base_model_name": "m"}' '["f=g"]'""",
            {"lora_modules": ("a=b", "c=d=e", "f=g")},
        ),
        ("""m --allowed-origins '["http://a", "http://b"]'""", {"allowed_origins": ("http://a", "http://b")}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m --logging-config.log_level CRITICAL --load-format safetensors", {"log_level": "error", "notes": []}),
        ("m --chat-template '- {{ a_b }}' --seed -3", {"chat_template": "- {{ a_b }}", "seed": -3}),
        ("m --kv-cache-dtype fp8_e5m2 --reasoning-parser ''", {"kv_cache_dtype": "fp8", "reasoning_parser": "auto"}),
        ("m --no-headless --kv-transfer-config '{}' --task generate --response-role assistant", {"model": "m"}),
    ],
)
def test_spellings(line, expected):
    options = vars(read(line))
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --max-model-lenn 5", "did you mean --max-model-len?"),
        ("serve m --api-ky k", "did you mean --api-key?"),
        ("serve m --swap-sapce 4", "did you mean --swap-space?"),
        ("serve m --max-num 4", "did you mean --max-num-seqs or --max-num-batched-tokens"),
        ("serve m --frobnicate", "there is no flag --frobnicate"),
        ("serve m --prefill-context-parallel-size 2 --middleware a.B", "by this number\n--middleware is refused"),
        ("serve --api-key k m", "no model was given"),
        ("serve m --hf-overrides.a", "needs a value"),
        ("serve m --api-key.a 1", "takes no JSON"),
        ("serve m -sc {method:ngram}", "not valid JSON"),
        ("serve m -sc.method ngram", "needs num_speculative_tokens"),
        ("serve m --structured-outputs-config.disable_any_whitespace true", "would change replies"),
        ("""serve m --lora-modules '{"name": "a"}'""", "an adapter is NAME=PATH"),
        ("serve m --task reward", "--task is refused: the tasks here are"),
        ("serve m --convert reward", "--convert is refused"),
        ("serve m --limit-mm-per-prompt image=-1", "must be a whole number, 0 or more"),
        ("serve m --limit-mm-per-prompt images=1", "did you mean image?"),
        ("serve m --limit-mm-per-prompt 4", "must be a JSON object"),
        ("serve m --media-io-kwargs.image.rgba_background_color [0,0,0]", "transparent on white"),
        ("serve m --reasoning-effort-map.hihg low", "has 'hihg', but the efforts are"),
        ("serve m --reasoning-effort-map.high 3", "must map high to a name"),
        ("serve m --load-format tensorizer", "must be one of auto, dummy"),
        ("serve m --override-generation-config.temprature 1", "did you mean temperature?"),
        ("serve m --override-generation-config.top_p 2", "top_p must be above 0"),
        ("serve m --generation-config nowhere", "nowhere/generation_config.json gave"),
        ("serve m --default-chat-template-kwargs.messages 1", "cannot set messages"),
        ("serve m --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("serve m --config missing.yaml", "--config missing.yaml: it cannot be read"),
        ("backend m --api-key k", "give it to `tokenwire frontend`"),
        ("backend m -asc 2", "only `tokenwire frontend` takes"),
        ("frontend -tp 2", "give it to `tokenwire backend`"),
        ("batch in --output out --model m --uds s", "--uds is refused"),
        ("batch in --output out --server 127.0.0.1:1 --swap-space 4", "cannot change a running server"),
    ],
)
def test_refusals(line, message, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(shlex.split(line)) == 2
    assert message in capsys.readouterr().err


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: from-file\nport: 9000\nmax_model_len: 8k\napi-key: [a, -b]\nserved-model-name: x\nrevision: null\n"
        "enable-prefix-caching: false\nno-enforce-eager: false\ntrust-remote-code: true\nswap-space: 4\n"
        "speculative-config: {method: ngram, num_speculative_tokens: 2}\nlora-modules:\n- {name: n, path: p}\n"
    )
    alone = read(f"--config {path}")
    assert (alone.model, alone.port, alone.max_model_len, alone.api_key) == ("from-file", 9000, 8000, ("a", "-b"))
    assert (alone.enable_prefix_caching, alone.num_speculative_tokens, alone.lora_modules) == (False, 2, ("n=p",))
    assert [note.split()[0] for note in alone.notes] == ["--trust-remote-code", "--swap-space"]
    both = read(f"m --api-key c --enable-prefix-caching --config={path}")
    assert (both.model, both.api_key, both.enable_prefix_caching, both.port) == ("m", ("c",), True, 9000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key:\n", "api-key is empty"),
        ("port: 1\napi-key: [secret\n", "not valid YAML at line 3$"),
        ("- port\n", "must map flags to values"),
        ("max-modle-len: 5\n", "did you mean --max-model-len"),
        ("enable-prefix-cachng: false\n", "did you mean --enable-prefix-caching"),
        ("config: other.yaml\n", "cannot name another file"),
    ],
)
def test_a_bad_config_file(tmp_path, text, message):
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SetupError, match=message):
        read(f"m --config {tmp_path}/serve.yaml")


def test_variables(environ, caplog):
    environ.update(VLLM_API_KEY="one key", VLLM_CPU_KVCACHE_SPACE="2", VLLM_BATCH_INVARIANT="1", VLLM_USE_V1="1")
    environ.update(VLLM_PORT="tcp://10.0.0.1:80", VLLM_SERVER_SERVICE_HOST="10.0.0.1", TOKENWIRE_API_KEY="")
    options = read("m")
    assert (options.api_key, options.kv_cache_memory_bytes, options.deterministic) == (("one key",), 2**31, True)
    assert len(options.notes) == 4 and caplog.messages == options.notes and "one key" not in caplog.text
    assert read("m --api-key flag").api_key == ("flag",)

    for command, note in ((frontend, "acts as --api-key"), (backend, "has no effect here")):
        args = parser_of(command).parse([])
        vllm_flags.translate(args)
        assert next(iter(args.notes)).message.startswith(f"VLLM_API_KEY {note}")

    environ.update(TOKENWIRE_API_KEY="ours")
    assert read("m").api_key == ("ours",)
    environ.update(VLLM_USE_MODELSCOPE="True")
    with pytest.raises(SetupError, match="VLLM_USE_MODELSCOPE is refused"):
        read("m")


def test_vllms_limits_are_kept_or_told(environ):
    environ.update(VLLM_MAX_COMPLETION_PROMPTS="16")
    assert read("m").max_prompts == 16
    environ.update(VLLM_MAX_COMPLETION_PROMPTS="100000")
    assert read("m").max_prompts == 2048
    environ.update(VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES="/adapters")
    with pytest.raises(SetupError, match="PATH_PREFIXES is refused"):
        read("m")


def test_the_hubs_flags_reach_its_client(environ):
    read("m --hf-token")
    assert "HF_TOKEN" not in environ
    read("m --download-dir /models --hf-token secret")
    assert (environ["HF_HUB_CACHE"], environ["HF_TOKEN"]) == ("/models", "secret")
