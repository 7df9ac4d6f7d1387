"""Who a request is served for, and what each API key may use."""

import grpc
import httpx
import pytest

from tests.support.calls import ask, failure, stub
from tests.support.fake_backend import FakeBackend
from tests.support.processes import wait_until
from tokenwire.client import Client
from tokenwire_backend.server.messages import tenant_of


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def complete(server, key, **fields):
    body = {"prompt": "Hi", "max_tokens": 2} | fields
    return httpx.post(f"{server.url}/v1/completions", json=body, headers=dict(bearer(key)), timeout=60)


def test_the_backend_learns_the_same_opaque_tenant_from_every_api(start, fleet):
    backend = start(FakeBackend())
    server = fleet([backend], "--api-key", "first-key", "second-key")
    complete(server, "first-key", user="ada")
    with Client(server.address, api_key="first-key") as client:
        client.generate("Hi", max_tokens=2, user="ada")
        client.embed("Hi", user="ada")
    hi = [{"role": "user", "content": "Hi"}]
    for path, body in [
        ("responses", {"input": hi, "user": "ada", "max_output_tokens": 2}),
        ("messages", {"messages": hi, "metadata": {"user_id": "ada"}, "max_tokens": 2}),
    ]:
        httpx.post(f"{server.url}/v1/{path}", json=body, headers=dict(bearer("first-key")), timeout=60)
    complete(server, "first-key", user=7)
    complete(server, "second-key", safety_identifier="ada")
    ada, *others, seven, elsewhere = [(each.tenant_key, each.tenant_user) for each in backend.submits]
    assert others == [ada] * 4 and all(ada)
    assert seven[0] == ada[0] != elsewhere[0] and seven[1] != ada[1] == elsewhere[1]
    exposed = f"{backend.submits} {httpx.get(f'{server.url}/metrics').text}"
    assert "first-key" not in exposed and '"ada"' not in exposed


@pytest.mark.parametrize("flag", ["--max-concurrent-requests-per-key", "--max-concurrent-requests"])
def test_one_keys_requests_in_flight_shut_out_no_other_key(start, fleet, flag):
    backend = start(FakeBackend())
    backend.hold_at = 5
    server = fleet([backend], "--api-key", "a", "b", flag, 2)
    streams = [stub(server).GenerateStream(ask(max_tokens=9), metadata=bearer("a")) for _ in range(2)]
    wait_until(lambda: len(backend.sequences) == 2)
    refused = complete(server, "a")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert complete(server, "b").status_code == 200
    streams[0].cancel()
    wait_until(lambda: complete(server, "a").status_code == 200)


def test_a_key_that_has_used_its_tokens_is_told_how_long_to_wait(start, fleet):
    server = fleet([start(FakeBackend())], "--api-key", "a", "b", "--max-tokens-per-minute-per-key", 60)
    assert complete(server, "a", max_tokens=9999999, prompt="x" * 9000).status_code == 400  # costs nothing
    assert complete(server, "a", max_tokens=358).status_code == 200  # 300 more than the minute's
    refused = complete(server, "a")
    assert refused.status_code == 429 and 200 < int(refused.headers["retry-after"]) <= 301
    error = failure(stub(server).Generate, ask(), metadata=bearer("a"))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(dict(error.trailing_metadata())["retry-after"]) > 200
    assert complete(server, "b").status_code == 200


def test_a_users_requests_with_several_prompts_queue_as_one_more_user(start, fleet):
    backend = start(FakeBackend())
    server = fleet([backend], "--api-key", "a")
    for user, prompt in [("ada", "Hi"), ("ada", ["a", "b"]), ("ada", ["c", "d"]), ("bob", ["a", "b"])]:
        complete(server, "a", user=user, prompt=prompt)
    single, *several, bob, _ = map(tenant_of, backend.submits)
    assert len(set(several)) == 1 and len({single, several[0], bob}) == 3
    assert len({each.tenant_key for each in backend.submits}) == 1


def test_a_batch_of_chats_needs_a_key_and_spends_its_tokens(start, fleet):
    backend = start(FakeBackend())
    server = fleet([backend], "--api-key", "a", "--max-tokens-per-minute-per-key", 60)

    def batch(key):
        body = {"messages": [[{"role": "user", "content": "x" * 100}]] * 3, "max_tokens": 1}
        return httpx.post(f"{server.url}/v1/chat/completions/batch", json=body, headers=dict(bearer(key)), timeout=60)

    assert [batch(key).status_code for key in ("wrong", "a")] == [401, 200]
    assert [bool(each.tenant_key) for each in backend.submits] == [True] * 3
    refused = batch("a")
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 200


def test_a_request_of_too_many_values_is_refused_before_it_is_parsed(start, fleet):
    server = fleet([start(FakeBackend())])
    many = b'{"prompt": "Hi", "metadata": [' + b"{}," * 2_000_000 + b"{}]}"
    refused = httpx.post(f"{server.url}/v1/completions", content=many, timeout=60)
    assert refused.status_code == 400 and "more than 400000 objects" in refused.text
    # The last item is malformed, which only reading every item would find.
    items = [{"role": "user", "content": "Hi"}] * 30_000 + [{"role": 5}]
    for path, field in [("chat/completions", "messages"), ("messages", "messages"), ("responses", "input")]:
        refused = httpx.post(f"{server.url}/v1/{path}", json={field: items}, timeout=60)
        assert refused.status_code == 400 and f"{field} has 30001 entries" in refused.text
    request = ask()
    request.token_ids.ids.extend([5] * 2_200_000)
    assert "list items" in failure(stub(server).Generate, request).details()
