import itertools
import time
import tracemalloc
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from tests.support.families import TEMPLATES
from tests.support.text import prepare, small, user
from tokenwire.errors import RequestError, SetupError
from tokenwire_frontend.prompt import sandbox
from tokenwire_frontend.prompt.budget import RenderError, RenderLimitError
from tokenwire_frontend.prompt.capabilities import probe
from tokenwire_frontend.prompt.sandbox import SandboxedTemplate


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages[0].__class__.__name__ }}",
        "{{ raise_exception.__globals__.time }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(a=1) }}",
        "{% include 'other' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
)
def test_a_template_cannot_reach_python_files_or_its_input(template):
    with pytest.raises(RenderError):
        SandboxedTemplate(template).render({"messages": [{}]})


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_time_is_bounded(template):
    with pytest.raises(RenderLimitError, match="too long"):
        SandboxedTemplate(template).render({}, seconds=0.02)
    with pytest.raises(RenderLimitError, match="too long"):
        probe(SandboxedTemplate(template), {})


@pytest.mark.parametrize(
    "value", ["'a' * 10**7", "'a'.ljust(10**7)", "['a'] * 10**6", "('a' * 1000).replace('a', 'b' * 10000)"]
)
def test_a_probe_gets_fewer_steps_with_large_values(value):
    loop = "{%% set s = %s %%}{%% for _ in range(1000) %%}{%% if 'c' in s %%}{%% endif %%}{%% endfor %%}"
    probe(SandboxedTemplate(loop % "'a'"), {})
    with pytest.raises(RenderLimitError, match="too long"):
        probe(SandboxedTemplate(loop % value), {})


@pytest.mark.parametrize(
    "template",
    [TEMPLATES["seed_oss"], "{{ strftime_now('%c') }}{% for m in messages %}{{ m.content }}{% endfor %}"],
    ids=["calls", "time of day"],
)
def test_what_a_template_is_found_to_support_does_not_depend_on_the_clock(template, monkeypatch):
    """A pause of the garbage collector counts as the thread's CPU time. Here every moment is a long one."""
    program = SandboxedTemplate("{% for _ in range(40) %}{% endfor %}" + template)
    calm, hours = probe(program, {}), itertools.count()

    class Racing(datetime):
        @classmethod
        def now(cls):
            return datetime(2030, 1, 1) + timedelta(hours=next(hours))

    monkeypatch.setattr(sandbox, "datetime", Racing)
    monkeypatch.setattr(time, "thread_time", lambda: 3600.0 * next(hours))
    racing = probe(program, {})
    assert replace(racing, tool_format=calm.tool_format) == calm and calm.failure is None
    assert type(racing.tool_format) is type(calm.tool_format)


DOUBLE = "{%% set n = namespace(s=%s) %%}{%% for _ in range(26) %%}{%% set n.s = %s %%}{%% endfor %%}"


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10**8 }}",
        "{{ [1] * 10**8 }}",
        "{{ 9 ** (9 ** 7) }}",
        "{{ 'a'.ljust(10**8) }}",
        "{{ 'a' | center(100000000) }}",
        "{{ '%100000000s' % 'a' }}",
        "{{ '{:100000000}'.format('a') }}",
        "{{ [[1]] | tojson(indent=10**8) }}",
        "{{ ('a' * 10000).replace('a', 'b' * 10000) }}",
        "{{ ('a' * 10000) | join('b' * 10000) }}",
        "{% set s = 'a' * 10**6 %}{% for _ in range(99) %}{{ s }}{% endfor %}",
        "{% set s = 'a' * 10**6 %}{% set t %}{% for _ in range(99) %}{{ s }}{% endfor %}{% endset %}",
        DOUBLE % ("'ab'", "n.s + n.s"),
        DOUBLE % ("'ab'", "n.s ~ n.s"),
        DOUBLE % ("'ab'", "[n.s, n.s] | join"),
        DOUBLE % ("'ab'", "'%s%s' % (n.s, n.s)"),
        DOUBLE % ("'ab'", "'{0}{0}'.format(n.s)"),
        DOUBLE % ("'ab'", "''.join([n.s, n.s])"),
        DOUBLE % ("'a' * 10000", "[n.s, n.s]") + "{{ n.s }}",
        DOUBLE % ("'a' * 10000", "[n.s, n.s]") + "{{ n.s | tojson }}",
    ],
)
def test_size_is_bounded(template):
    tracemalloc.start()
    try:
        with pytest.raises(RenderLimitError, match="too large"):
            SandboxedTemplate(template).render({})
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_the_checks_leave_ordinary_operations_alone():
    template = (
        "{{ 2 ** 3 % 5 * 2 + 1 }} {{ '-' * 2 ~ 1 }} {{ '%s=%03d' % ('a', 1) }} {{ '{:>3}'.format('b') }} "
        "{{ 'a\nb' | indent(1) }} {{ [1, 2] | map('string') | join(', ') | replace('1', 'x') }} "
        "{{ '-'.join(['é', 'b']) }} "
        "{% for x in 'abc' %}{{ loop.length }}{{ loop.last }}{% if x == 'b' %}{% break %}{% endif %}{% endfor %}"
    )
    assert SandboxedTemplate(template).render({}) == "7 --1 a=001   b a\n b x, 2 é-b 3False3False"


def test_a_limit_refuses_the_request_or_the_flag_that_hit_it():
    model = small(template="{{ messages[0].content }}{{ 'a' * (count or 0) }}")
    with pytest.raises(RequestError, match="too large"):
        prepare(model, user("Hi"), chat_template_kwargs={"count": 10**12})
    assert prepare(model, user("Hi")).prompt == "Hi"
    with pytest.raises(SetupError, match="too large"):
        small(chat_template="{{ messages * 10**12 }}")


def test_jinja_in_a_message_is_text():
    assert "{{ 6 * 7 }}" in prepare(small(), user("{{ 6 * 7 }}")).prompt
