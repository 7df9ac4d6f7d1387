"""Images through real processes and clients."""

import base64
import http.server
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
import torch
from PIL import Image, ImageDraw

from tests.support import ROOT
from tests.support.processes import Server, backend, frontend, serve, wait_until
from tests.support.vision import IMAGE, data_url, file_of, noise_image, showing, tiny_vision_checkpoint
from tokenwire import LLM, SamplingParams
from tokenwire._common.replies import join
from tokenwire.client import Client

pytestmark = pytest.mark.slow

FILE = file_of(noise_image(40, 24))
CHAT = showing(FILE, "What is it?")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    tiny_vision_checkpoint(folder, "qwen3_vl")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ("--allowed-media-domains", "127.0.0.1", "--max-images", 2, "--served-model-name", "m")
    with serve(folder, *flags, "--tensor-parallel-size", 2) as server:
        yield server


@pytest.fixture
def site():
    """A web server on loopback. Its `paths` are those that it was asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.paths.append(self.path)
            target = {"/moved": "/image", "/away": f"http://localhost:{site.server_port}/unlisted", "/loop": "/loop"}
            self.send_response(302 if self.path in target else 200 if self.path == "/image" else 404)
            self.send_header("location", target.get(self.path, ""))
            self.end_headers()
            self.wfile.write(FILE)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.paths = []
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def post(server, messages):
    body = {"messages": messages, "temperature": 0, "max_tokens": 8}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)


def text_of(response):
    return response.json()["choices"][0]["message"]["content"]


def test_every_api_shows_the_model_the_same_image(server):
    expected = text_of(post(server, CHAT))
    assert expected != text_of(post(server, showing(noise_image(40, 24, seed=1), "What is it?")))
    parts = [{"type": "input_image", "image_url": data_url(FILE)}, {"type": "input_text", "text": "What is it?"}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        reply = client.responses.create(
            model="m", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=8
        )
        assert reply.output_text == expected
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    with anthropic.Anthropic(base_url=server.url, api_key="-") as client:
        reply = client.messages.create(
            model="m", messages=[{"role": "user", "content": parts}], max_tokens=8, extra_body={"temperature": 0}
        )
        assert reply.content[0].text == expected
    with Client(server.address) as client:
        assert client.generate(CHAT, temperature=0, max_tokens=8).choices[0].text == expected
        assert list(client.render(CHAT).token_ids).count(IMAGE) == 15


def test_bad_images_get_a_400_that_names_their_message(server):
    for data in (b"not an image", b"", *(file_of(noise_image(40, 24), kind)[:-60] for kind in ("PNG", "JPEG", "WEBP"))):
        response = post(server, [*showing("Hi"), {"role": "assistant", "content": "Hi"}, *showing(data)])
        assert response.status_code == 400 and "messages[2]" in response.text
    assert "--max-images" in post(server, showing(FILE, FILE, FILE)).text
    assert post(server, showing(noise_image(1000, 2))).status_code == 400


def test_only_listed_hosts_are_fetched(server, site):
    def fetching(url):
        image = {"type": "image_url", "image_url": {"url": url}}
        return post(server, [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}])

    listed = f"http://127.0.0.1:{site.server_port}"
    assert text_of(fetching(f"{listed}/moved")) == text_of(post(server, CHAT))
    for url, problem in {
        f"http://localhost:{site.server_port}/unlisted": "--allowed-media-domains",
        f"{listed}/away": "--allowed-media-domains",
        f"{listed}/loop": "redirects",
        f"{listed}/missing": "404",
        "file:image.png": "does not start with",
    }.items():
        response = fetching(url)
        assert response.status_code == 400 and problem in response.text
    assert "/unlisted" not in site.paths


def test_a_stream_with_an_image_outlives_its_backend(folder, tmp_path):
    held, settings = (
        tmp_path / "held",
        {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True},
    )
    flags = ("--threads", 1, "--logits-processors", "tests.support.holding:Hold")
    backends = [backend(folder, *flags, env={"PYTHONPATH": str(ROOT)}) for _ in range(2)]
    with backends[0], backends[1], frontend(*backends) as server, Client(server.address) as client:
        wait_until(lambda: server.metric("ready_backends") == 2)
        expected = client.generate(CHAT, **settings).choices[0].token_ids
        stream = client.stream(
            CHAT, **settings, logits_processors={"Hold": json.dumps({"position": 8, "path": str(held)})}
        )
        wait_until(lambda: os.path.lexists(held))
        next(each for each in backends if each.process.pid == int(os.readlink(held))).kill()
        assert join(stream).choices[0].token_ids == expected and server.metric("failovers_total") == 1


def test_other_streams_take_steps_while_an_image_is_encoded(folder, tmp_path):
    busy, settings = tmp_path / "busy", {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    flags = ("backend", folder, "--threads", 1, "--port", 0, "--grpc-port", 0)
    slow = Server("tests.support.busy_tower", *flags, env={"BUSY_FILE": str(busy)})
    with ThreadPoolExecutor(1) as pool, slow, frontend(slow) as server, Client(server.address) as client:
        with_image = pool.submit(post, server, CHAT)
        wait_until(busy.exists)
        assert len(join(client.stream(showing("Hi"), **settings)).choices[0].token_ids) == 24
        assert not with_image.done()
        busy.unlink()
        assert with_image.result().status_code == 200


def test_smolvlm_describes_a_picture_in_transformers_words():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, settings = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}
    picture, question = Image.new("RGB", (320, 240), "white"), "What colour is the circle?"
    ImageDraw.Draw(picture).ellipse((80, 40, 240, 200), fill="red")
    with LLM(name, dtype="float32", mm_processor_kwargs=settings) as llm:
        [result] = llm.chat(showing(picture, question), SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)

    processor = AutoProcessor.from_pretrained(name, backend="pil", **settings)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[picture], return_tensors="pt"
    )
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    assert [*result.prompt_token_ids, *result.outputs[0].token_ids] == expected
    assert "red" in result.outputs[0].text.lower()
