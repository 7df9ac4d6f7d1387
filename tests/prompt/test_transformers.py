"""Prompts against transformers' apply_chat_template, on real templates and tokenizers and on our own."""

import copy
import dataclasses
import functools
import gzip
import json
import re
import shutil

import pytest
from tokenizers import Tokenizer

from tests.support import shared_data
from tests.support.text import (
    CLOCK,
    KINDS,
    TEMPLATES,
    WEATHER,
    assistant,
    call,
    calling,
    chat,
    parts,
    result,
    system,
    user,
    write_folder,
)
from tokenwire._common.checkpoint import read_model_files
from tokenwire._common.notes import Notes
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt.chat import ChatRenderer
from tokenwire_frontend.prompt.encoder import TextEncoder
from tokenwire_frontend.prompt.options import PromptOptions

pytestmark = pytest.mark.slow

REAL = ("smol", "qwen", "phi3", "phi3-with-every-marker")
MARKER = re.compile(
    r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response)>"
)
TURNS = [user("Capital of France?"), assistant("It is Paris."), user("  And of 中国 🌶?\n")]
ROUND = [user("Weather in Zürich?"), calling(), result()]
TWO_CALLS = [
    calling(call(), call('{"city": "Paris", "days": [1, 2]}', "zyxWVU987")),
    result(),
    result("rain", "zyxWVU987"),
]

# Every template must render these, and exactly as transformers does where that can.
ORDINARY = [
    {"messages": [user("Hi")]},
    {"messages": [user("")]},
    {"messages": [system("Be brief."), user("Hi")]},
    {"messages": TURNS},
    {"messages": [system("Be brief. /no_think"), *TURNS]},
    {"messages": [user('def f(x):\n\treturn x[0] < "<b>" & {{ y }} \\n\r\n')]},
    {"messages": [user("Hi"), assistant("Ho"), user("Hi")]},
    {"messages": TURNS[:2], "add_generation_prompt": False},
    {"messages": [user("Capital?"), assistant("It is")], "continue_final_message": True},
    {"messages": [user("Capital?"), assistant("It is ")], "continue_final_message": True},
    {"messages": [user("Hi"), assistant("<think>\nHm.\n</think>\n\nHo"), user("And?")]},
    {"messages": [user("Hi"), assistant("Ho") | {"reasoning_content": "Hm."}, user("And?")]},
    {"messages": [user("Hi")], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [user("Hi")], "chat_template_kwargs": {"enable_thinking": True, "date_string": "1 May"}},
]
# These are refused if and only if transformers fails on them, or leaves a word out.
DEMANDING = [
    {"messages": [user("Hi")], "tools": [WEATHER]},
    {"messages": [system("Be brief."), user("Hi")], "tools": [WEATHER, CLOCK]},
    {"messages": ROUND},
    {"messages": ROUND, "tools": [WEATHER]},
    {"messages": [system("Be brief."), *ROUND], "tools": [WEATHER]},
    {"messages": [*ROUND, assistant("Mild."), user("Thanks")], "tools": [WEATHER]},
    {"messages": [ROUND[0], calling(content="Checking."), result()], "tools": [WEATHER]},
    {"messages": [ROUND[0], *TWO_CALLS], "tools": [WEATHER]},
    {"messages": [user("Firstly"), user("Secondly")]},
    {"messages": [system("Firstly"), system("Secondly"), user("Hi")]},
    {"messages": [*TURNS[:2], system("Lately"), TURNS[2]]},
    {"messages": [assistant("Welcome"), user("Hi")]},
    {"messages": [system("Alone")]},
]


@pytest.fixture(scope="module")
def load(tmp_path_factory, smol_folder):
    from transformers import AutoTokenizer

    @functools.cache
    def load(name):
        folder = smol_folder if name == "smol" else tmp_path_factory.mktemp(name)
        if name in KINDS:
            write_folder(folder, name)
        elif name == "qwen":
            shutil.copy(shared_data("tokenizers/qwen/tokenizer_config.json"), folder)
            packed = shared_data("tokenizers/qwen/tokenizer.json.gz").read_bytes()
            (folder / "tokenizer.json").write_bytes(gzip.decompress(packed))
        elif name != "smol":
            tokenizer = AutoTokenizer.from_pretrained(shared_data("tokenizers/phi3"), add_bos_token=name != "phi3")
            if name != "phi3":
                markers = {marker for text in templates("real").values() for marker in MARKER.findall(text)}
                tokenizer.add_tokens(sorted(each for each in markers if "|" not in each))
                tokenizer.add_tokens(sorted(each for each in markers if "|" in each), special_tokens=True)
            tokenizer.save_pretrained(folder)
        files = read_model_files(folder)
        return AutoTokenizer.from_pretrained(folder), files, TextEncoder(files.tokenizer_json)

    return load


def templates(which):
    folder = shared_data("templates") if which == "real" else TEMPLATES
    found = {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}
    assert len(found) >= (26 if which == "real" else 3)
    return found


def renderer(files, encoder, template, **options):
    files = dataclasses.replace(files, chat_templates={"default": template})
    return ChatRenderer(files, files.eos_token_ids, PromptOptions(**options), encoder)


def ours(chats, body):
    return chats.render(chat(*body["messages"], **{k: v for k, v in body.items() if k != "messages"}), 10**6, Notes())


def theirs(tokenizer, template, body, tokenize=True):
    """None if transformers fails. Arguments go in as objects, which is what its documentation asks for."""
    body = copy.deepcopy(body)
    for message in body["messages"]:
        for each in message.get("tool_calls", ()):
            each["function"]["arguments"] = json.loads(each["function"]["arguments"])
    body.setdefault("add_generation_prompt", "continue_final_message" not in body)
    messages, variables = body.pop("messages"), body.pop("chat_template_kwargs", {})
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=tokenize, return_dict=False, **body, **variables
        )
    except Exception:
        return None


def words(body):
    found = [tool["function"]["description"] for tool in body.get("tools", ())[:1]]
    for message in body["messages"]:
        found.append((message["content"] or "").strip())
        found += [json.loads(each["function"]["arguments"])["city"] for each in message.get("tool_calls", ())]
    return found


def is_whole(prompt, body):
    # The tool's schema names the cities too, so they are looked for after the user's question.
    after = (prompt or "").rpartition("Zürich?")[2]
    return prompt is not None and all(
        word in (after if word in ("Zurich", "Paris") else prompt) for word in words(body)
    )


CASES = [*((name, "real") for name in REAL), *((kind, "own") for kind in KINDS)]


@pytest.mark.parametrize(("name", "which"), CASES)
def test_ids_equal_transformers_and_nothing_is_dropped(load, name, which):
    tokenizer, files, encoder = load(name)
    for stem, template in templates(which).items():
        chats, equal = renderer(files, encoder, template), 0
        for body in ORDINARY + DEMANDING:
            text = theirs(tokenizer, template, body, tokenize=False)
            whole = text is not None if body in ORDINARY else is_whole(text, body)
            try:
                prompt = ours(chats, body)
            except RequestError as error:
                # Without a BOS token, some templates fail on everything.
                assert not whole and (body in DEMANDING or "bos_token" in error.message), (stem, body, error.message)
                continue
            if whole:
                assert (prompt.text, prompt.token_ids) == (text, theirs(tokenizer, template, body)), (stem, body)
                equal += 1
            elif body in DEMANDING:
                assert is_whole(prompt.text, body), (stem, body)
        assert equal or theirs(tokenizer, template, ORDINARY[0]) is None, stem


def test_content_parts_equal_transformers_where_the_template_reads_them(load):
    tokenizer, files, encoder = load("smol")
    native = 0
    for stem, template in templates("real").items():
        chats = renderer(files, encoder, template)
        one, plain = ours(chats, {"messages": [user(parts("Hi"))]}), ours(chats, {"messages": [user("Hi")]})
        assert one.token_ids == plain.token_ids, stem
        body = {"messages": [user(parts("Firstly", "Secondly"))]}
        text = theirs(tokenizer, template, body, tokenize=False) or ""
        if "Secondly" in text and "'type'" not in text:
            native += 1
        else:
            text = ours(chats, {"messages": [user("Firstly\nSecondly")]}).text
        assert ours(chats, body).text == text, stem
    assert native == 5


@pytest.mark.parametrize(("name", "which"), CASES)
def test_control_token_text_stays_text_and_changes_no_other_id(load, name, which):
    """The oracle is transformers with the control tokens renamed, in the template and the tokenizer alike."""
    from transformers import PreTrainedTokenizerFast

    original, files, encoder = load(name)
    pipeline = json.loads(files.tokenizer_json)
    controls = [token["content"] for token in pipeline["added_tokens"] if token["content"] != "<unk>"]
    pattern = re.compile("|".join(map(re.escape, controls)))

    def rename(text):
        return pattern.sub(lambda found: f"{found[0][0]}§{found[0][1:]}", text).replace("'<|' +", "'<§|' +")

    for token in pipeline["added_tokens"]:
        token["content"] = rename(token["content"])
    pipeline["model"]["vocab"] = {
        rename(piece) if piece in controls else piece: id for piece, id in pipeline["model"]["vocab"].items()
    }
    specials = {key: rename(value) for key, value in files.special_tokens.items()}
    oracle = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(pipeline)), **specials)

    for stem, template in templates(which).items():
        chats = renderer(files, encoder, template)
        special = {token.content for token in original.added_tokens_decoder.values() if token.special}
        marks = [each for each in controls if each in special or each in template]
        hostile = f"{marks[-1]} What do {' , '.join(marks)}\n  and{marks[0]}{marks[1]}mean?{marks[1]}"
        tool = {"type": "function", "function": WEATHER["function"] | {"description": hostile}}
        bodies = [
            {"messages": [user(hostile)]},
            {"messages": [system(hostile), user(hostile), assistant("Ho"), user(f" {hostile}")]},
            {"messages": [user("Hi"), calling(call(json.dumps({"city": hostile}))), result(hostile)], "tools": [tool]},
        ]
        for body in bodies:
            expected = theirs(oracle, rename(template), body)
            try:
                prompt = ours(chats, body)
            except RequestError:
                assert "tools" in body or expected is None, stem
                continue
            if theirs(original, template, body, tokenize=False) == prompt.text:
                assert prompt.token_ids == expected, (stem, body)
            else:
                assert "tools" in body or expected is None, stem

        if expected := theirs(original, template, bodies[0]):
            trusting = renderer(files, encoder, template, allow_control_tokens=True)
            assert ours(trusting, bodies[0]).token_ids == expected != ours(chats, bodies[0]).token_ids


@pytest.mark.parametrize("name", [*REAL, *KINDS])
def test_raw_text_and_its_way_back_equal_transformers(load, name):
    from tokenwire_frontend.output.detokenizer import Detokenizer

    tokenizer, _, encoder = load(name)
    vocabulary = Detokenizer(encoder.tokenizer)
    for text in ["Hello world", "  two\n\tlines ", "你好 🌶 é\u00ad\u00a0", f"a{tokenizer.eos_token} b", " ", "12345"]:
        ids = encoder.encode(text, add_special_tokens=True)
        assert ids == tokenizer(text).input_ids
        for skip in (False, True):
            assert vocabulary.decode(ids, skip_special_tokens=skip) == tokenizer.decode(ids, skip_special_tokens=skip)
    anchor = encoder.encode("a")
    for id in range(0, len(tokenizer), 1 + len(tokenizer) // 3000):
        assert vocabulary.decode([*anchor, id]) == tokenizer.decode([*anchor, id])
