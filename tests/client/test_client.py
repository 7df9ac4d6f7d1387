import asyncio
import inspect
import subprocess
import sys

import grpc
import pytest
import trustme

from tests.support.fake_backend import letters
from tests.support.processes import free_port, frontend, wait_until
from tokenwire._common.replies import join
from tokenwire.backend.v1 import engine_pb2 as link
from tokenwire.client import AsyncClient, Client, ErrorCode, Options, RequestError
from tokenwire.client._requests import generate_request
from tokenwire.v1 import inference_pb2 as pb

HI = [{"role": "user", "content": "Hi"}]
HI_PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def failure(call, *arguments, **keywords):
    with pytest.raises(RequestError) as caught:
        call(*arguments, **keywords)
    return caught.value


@pytest.mark.parametrize("prompt", ["Hi", [72, 105], (72, 105), pb.GenerateRequest(prompt="Hi")])
def test_every_kind_of_prompt(client, prompt):
    reply = client.generate(prompt, seed=3, max_tokens=5, temperature=None)
    assert reply.choices[0].text.encode() == bytes(letters(b"Hi", 3, 5))


def test_messages_render_the_same_in_every_spelling(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}]
    for messages in (HI, parts, [pb.Message(role="user", content="Hi")]):
        assert client.render(messages).prompt == HI_PROMPT
    assert client.detokenize(client.tokenize(HI)) == HI_PROMPT


def test_a_stream_joins_to_the_whole_reply(client):
    options = {"seed": 1, "n": 3, "max_tokens": 20, "logprobs": 2, "return_token_ids": True}
    assert join(client.stream(HI, **options)).choices == client.generate(HI, **options).choices


def test_there_is_a_keyword_for_every_field_of_a_request():
    fields = {field.name for kind in (pb.GenerateRequest, pb.Chat, pb.Sampling) for field in kind.DESCRIPTOR.fields}
    assert Options.__optional_keys__ == fields - {"prompt", "chat", "token_ids", "messages", "sampling", "notes"}


def test_keywords_reach_the_engine_even_when_zero(client, backend):
    client.generate("Hi", model="tuned", seed=0, temperature=0, max_tokens=1, logit_bias={5: -1.5}, cache_salt="s")
    [submit] = backend.submits
    assert (submit.adapter, submit.cache_salt, submit.sampling.seed, submit.sampling.temperature) == (
        "tuned",
        "s",
        0,
        0,
    )
    assert dict(submit.sampling.logit_bias) == {5: -1.5}


def test_python_values_become_json_text():
    tool = {"type": "function", "function": {"name": "wx"}}
    call = {"id": "a", "function": {"name": "wx", "arguments": {"city": "Zürich"}}}
    options = {"tools": [tool], "tool_choice": tool, "stop": "end", "structured_outputs": {"json": {"type": "null"}}}
    request = generate_request([{"role": "assistant", "content": None, "tool_calls": [call]}], options)
    assert request.chat.messages[0] == pb.Message(
        role="assistant", tool_calls=[pb.ToolCall(id="a", name="wx", arguments='{"city": "Zürich"}')]
    )
    assert request.chat.tools == ['{"type": "function", "function": {"name": "wx"}}']
    assert request.chat.tool_choice.name == "wx"
    assert request.sampling == pb.Sampling(stop=["end"], structured_outputs={"json": '{"type": "null"}'})


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"temperature": "hot"}, "temperature"),
        ("Hi", {"max_tokens": 2**40}, "max_tokens"),
        ("Hi", {"tools": []}, "tools"),
        (["Hi"], {}, "prompt"),
        (b"Hi", {}, "prompt"),
        (HI[0], {}, "prompt"),
        ([], {}, "prompt"),
        ([{"content": "Hi"}], {}, "messages[0].role"),
        ([{"role": "user", "contents": "Hi"}], {}, "messages[0].contents"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "messages[0].content[0].type"),
        (HI, {"tool_choice": "always"}, "tool_choice"),
        (HI, {"structured_outputs": {"choice": "yes"}}, "structured_outputs"),
    ],
)
def test_bad_input_names_its_field(client, prompt, options, field):
    error = failure(client.generate, prompt, **options)
    assert (error.code, error.field) == (ErrorCode.INVALID, field)


def test_a_misspelt_keyword_is_a_type_error(client):
    with pytest.raises(TypeError, match="max_token"):
        client.generate("Hi", max_token=1)


def test_codes(client, backend, server):
    assert failure(client.generate, "Hi", model="other").code is ErrorCode.NOT_FOUND
    assert failure(list, client.stream("Hi", model="other")).code is ErrorCode.NOT_FOUND
    for sent, code in ((link.ERROR_CODE_OVERLOADED, ErrorCode.OVERLOADED), (link.ERROR_CODE_FAILED, ErrorCode.FAILED)):
        backend.script = lambda _, sent=sent: link.Error(code=sent, message="no")
        assert failure(client.generate, "Hi").code is code
    backend.script = None
    with Client(server.address, max_message_bytes=500) as small:
        assert failure(small.generate, "x" * 600).code is ErrorCode.TOO_LARGE
        assert failure(small.generate, "x", max_tokens=600).code is ErrorCode.TOO_LARGE
    with Client(f"127.0.0.1:{free_port()}") as lost:
        assert failure(lost.model_info).code is ErrorCode.UNAVAILABLE
    with Client(backend.address) as mistaken:
        assert "not a tokenwire frontend" in failure(mistaken.model_info).message


def test_a_reply_may_exceed_the_default_limit_of_grpc(client):
    assert client.generate("x" * 7000, max_tokens=7, logprobs=20, n=2, echo=True).ByteSize() > 1 << 20
    assert client.generate("x", max_tokens=1000, logprobs=20, n=16).ByteSize() > 4 << 20


def test_a_deadline_stops_the_work(server, backend):
    backend.frozen = True
    with Client(server.address, timeout=0.3) as client:
        assert failure(client.generate, "Hi").code is ErrorCode.DEADLINE
    wait_until(lambda: not backend.sequences)


def test_closing_or_dropping_a_stream_cancels_it(client, backend):
    backend.step_seconds = 0.05
    with client.stream("Hi") as stream:
        next(stream)
        assert backend.sequences
    assert list(stream) == []
    wait_until(lambda: not backend.sequences, 60)
    for _ in client.stream("Hi"):
        break
    wait_until(lambda: not backend.sequences, 60)


async def test_the_async_client_gives_what_the_blocking_one_does(client, server):
    async with AsyncClient(server.address) as other:
        whole = client.generate(HI, seed=1, max_tokens=9).choices
        assert (await other.generate(HI, seed=1, max_tokens=9)).choices == whole
        assert join([piece async for piece in other.stream(HI, seed=1, max_tokens=9)]).choices == whole
        assert await other.render(HI, seed=1) == client.render(HI, seed=1)
        assert await other.tokenize("Hi") == client.tokenize("Hi") == [72, 105]
        assert await other.detokenize([72, 257], skip_special_tokens=True) == "H"
        vectors = (await other.embed(["Hi", [72, 105]], dimensions=4)).embeddings
        assert list(vectors) == list(client.embed("Hi", dimensions=4).embeddings) * 2
        assert await other.model_info() == client.model_info()
        with pytest.raises(RequestError) as caught:
            await anext(other.stream("Hi", top_p=2))
        assert caught.value.field == "top_p"


async def test_async_cancelling_stops_the_work(server, backend):
    backend.step_seconds = 0.05

    async def settled(running):
        await asyncio.to_thread(wait_until, lambda: bool(backend.sequences) == running, 60)

    async with AsyncClient(server.address) as client:
        async with client.stream("Hi") as stream:
            await anext(stream)
        assert [piece async for piece in stream] == []
        await settled(False)
        async for _ in client.stream("Hi"):
            break
        await settled(False)
        task = asyncio.create_task(client.generate("Hi"))
        await settled(True)
        task.cancel()
        await settled(False)


def test_an_async_client_may_be_made_before_its_loop(server):
    async def ask(client):
        async with client:
            return await client.model_info()

    assert asyncio.run(ask(AsyncClient(server.address))).model == "fake"


def test_both_clients_have_the_same_signatures():
    def methods(kind):
        public = [name for name in dir(kind) if not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(Client) == methods(AsyncClient)


def test_tls_and_keys(backend, tmp_path, tokenwire):
    authority, ca, own = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    flags = ["--ssl-certfile", own, "--ssl-keyfile", own, "--ssl-ca-certs", ca, "--api-key", "k"]
    credentials = grpc.ssl_channel_credentials(ca.read_bytes(), own.read_bytes(), own.read_bytes())
    with frontend(backend, *flags, ready=False) as server:
        with Client(server.address, tls=credentials, api_key="wrong") as client:
            assert failure(client.model_info).code is ErrorCode.UNAUTHENTICATED
        with Client(server.address, tls=True, api_key="k") as client:
            assert failure(client.model_info).code is ErrorCode.UNAVAILABLE
        chat = [
            "chat",
            "Hi",
            "--server",
            server.address,
            "--max-tokens",
            1,
            "--tls-ca-certs",
            ca,
            "--tls-certfile",
            own,
        ]
        wait_until(lambda: tokenwire(*chat, "--api-key", "k").code == 0, 60)
        assert "--api-key" in tokenwire(*chat).err
        assert "missing.pem" in tokenwire(*chat, "--tls-keyfile", tmp_path / "missing.pem").err


def test_the_client_imports_nothing_heavy():
    code = "import sys, tokenwire.client; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "tokenizers", "starlette", "tokenwire_frontend", "tokenwire.kserve"}
