import argparse
import dataclasses
import json

import pytest

from tokenwire._common.flags import add_flags, read_flags, restore_options, with_dashes
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions


def read(line="", **environ):
    parser = argparse.ArgumentParser()
    add_flags(parser, BackendOptions)
    return read_flags(parser.parse_args(with_dashes(line.split())), BackendOptions, environ)


def test_dashes_and_underscores_in_names_but_not_in_values():
    options = read(
        "--max_model_len=9 --no_enable-prefix_caching --model=a_b --lora_modules x=p_q y=r --lora-modules z=s"
    )
    assert (options.max_model_len, options.enable_prefix_caching, options.model) == (9, False, "a_b")
    assert options.lora_modules == ("x=p_q", "y=r", "z=s")


def test_a_flag_beats_a_variable_which_beats_the_default():
    options = read("--port 0", TOKENWIRE_PORT="5", TOKENWIRE_GRPC_PORT="6", TOKENWIRE_ENFORCE_EAGER="True")
    assert (options.port, options.grpc_port, options.enforce_eager, options.block_size) == (0, 6, True, 16)


def test_variables_that_kubernetes_injects_are_ignored():
    assert read(TOKENWIRE_PORT="tcp://10.0.0.1:80").port == 8001


@pytest.mark.parametrize(
    ("line", "environ", "message"),
    [
        ("--port 70000", {}, "--port must be at most 65535, not 70000"),
        ("--threads 0", {}, "--threads must be at least 1"),
        ("--threads two", {}, "--threads must be a whole number"),
        ("--gpu-memory-utilization nan", {}, "finite"),
        ("--hf-overrides {a:1}", {}, "--hf-overrides is not valid JSON"),
        ("--hf-overrides []", {}, "--hf-overrides must be a JSON object"),
        ("--device tpu", {}, "--device must be one of auto, cpu, cuda, not 'tpu'"),
        ("", {"TOKENWIRE_DETERMINISTIC": "maybe"}, "TOKENWIRE_DETERMINISTIC must be true or false"),
    ],
)
def test_a_bad_value_names_where_it_came_from(line, environ, message):
    with pytest.raises(SetupError, match=message):
        read(line, **environ)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("1M", 1 << 20), ("auto", None), ("-1", None)],
)
def test_a_length_as_vllm_spells_it(text, tokens):
    assert read(f"--max-model-len {text}", TOKENWIRE_MAX_MODEL_LEN="7").max_model_len == tokens


def test_options_reach_a_child_process_unchanged():
    options = read('--lora-modules a=b --hf-overrides {"layer_types":["full_attention"]} --log-level INFO')
    assert options.hf_overrides == {"layer_types": ["full_attention"]} and options.log_level == "info"
    assert restore_options(BackendOptions, json.loads(json.dumps(dataclasses.asdict(options)))) == options
