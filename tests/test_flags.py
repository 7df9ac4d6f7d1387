import argparse

import pytest

from tokenwire._common.flags import add_flags, read_flags, with_dashes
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
        ("--quantization awq", {}, "--quantization must be one of int8, not 'awq'"),
        ("", {"TOKENWIRE_DETERMINISTIC": "maybe"}, "TOKENWIRE_DETERMINISTIC must be true or false"),
    ],
)
def test_a_bad_value_names_where_it_came_from(line, environ, message):
    with pytest.raises(SetupError, match=message):
        read(line, **environ)
