"""Small tokenizers and templates of our own, and ways to drive the text half of the frontend without a server."""

import functools
import itertools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support import ROOT
from tokenwire._common.model_files import ModelFiles
from tokenwire._common.replies import join
from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.requests import read_chat
from tokenwire_frontend.core.served_model import ServedModel
from tokenwire_frontend.prompt.options import PromptOptions

KINDS = ("byte-level", "sentencepiece")
TEMPLATES = ROOT / "tests" / "prompt" / "templates"
SPECIAL = ("<s>", "<|open|>", "<|close|>", "<|user|>", "<|assistant|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")
ADDED = ("<tool_call>", "</tool_call>", "<think>", "</think>", "<unused>")
_CORPUS = 'Hello world the capital of France is Paris Paris. What is the weather? {"name": "arguments"} user assistant'

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where.", "enum": ["Zurich", "Paris"]}},
    "required": ["city"],
}
WEATHER = {"type": "function", "function": {"name": "wx", "description": "The weather.", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "now"}}


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def call(arguments='{"city": "Zurich"}', id="abcDEF123", name="wx"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None):
    return {"role": "assistant", "content": content, "tool_calls": list(calls or [call()])}


def result(content="21 degrees", id="abcDEF123"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@functools.cache
def tokenizer_json(kind):
    """Both add a BOS. The SentencePiece one has byte fallback, and tokens that swallow the whitespace after them."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator([_CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.train_from_iterator([_CORPUS], trainers.BpeTrainer(show_progress=False))
        trained = json.loads(tokenizer.to_str())["model"]
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
        merges = [tuple(merge) for merge in trained["merges"]]
        tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    swallows = kind == "sentencepiece"
    tokenizer.add_special_tokens([AddedToken(text, rstrip=swallows, normalized=False) for text in SPECIAL])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[bos])
    return tokenizer.to_str()


def template_text(name):
    return name if "{" in name else (TEMPLATES / f"{name}.jinja").read_text()


def small_files(kind="byte-level", template="tagged", generation_config=None):
    """`template` is a name in tests/prompt/templates, a template's text, or None."""
    eos = Tokenizer.from_str(tokenizer_json(kind)).token_to_id("<|close|>")
    return ModelFiles(
        tokenizer_json(kind),
        {"bos_token": "<s>", "eos_token": "<|close|>"},
        {"default": template_text(template)} if template else {},
        "tokenizer_config.json",
        [eos],
        generation_config or {},
    )


def served(files, max_model_len=8192, **options):
    return ServedModel.without_backend("m", files, {}, PromptOptions(**options), max_model_len=max_model_len)


@functools.cache
def small(kind="byte-level", template="tagged", **options):
    return served(small_files(kind, template), **options)


def write_folder(folder, kind="byte-level", template="tagged", **config):
    """A checkpoint with no weights."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json(kind))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|close|>"}
    settings |= {"chat_template": template_text(template)} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | config))
    return folder


def chat(*messages, **fields):
    """From the fields of an OpenAI body."""
    return read_chat({"messages": list(messages), **fields})


def prepare(model, *messages, sampling=None, **fields):
    return model.prepare(pb.GenerateRequest(chat=chat(*messages, **fields), sampling=sampling), seed=0)


def complete(model, prompt="Hello", **sampling):
    return model.prepare(pb.GenerateRequest(prompt=prompt, sampling=sampling), seed=0)


def ids_of(model, text):
    """The tokens of a text as a model would write them in the middle of a reply."""
    head = model.encoder.encode("<unused>" if "<unused>" in model.detokenizer.added_ids else "<|endoftext|>")
    return model.encoder.encode(model.detokenizer.decode(head) + text)[len(head) :]


def bytewise(model, text):
    """The same text with a token for each byte, markers included."""
    by_byte = {model.detokenizer[id]: id for id in reversed(range(min(model.info.vocab_size, 512)))}
    return [by_byte[bytes([byte])] for byte in text.encode()]


def stream(prepared, token_ids, cuts=(), finish=engine_pb2.FINISH_LENGTH):
    """Plays the engine for choice 0, with one output between each two cuts. Returns every message of the reply."""
    reply, messages = prepared.reply(), []
    edges = [0, *sorted(cut for cut in set(cuts) if 0 < cut < len(token_ids)), len(token_ids)]
    for start, end in itertools.pairwise(edges):
        output = engine_pb2.Output(token_ids=token_ids[start:end], finish=finish if end == len(token_ids) else None)
        if prepared.sampling.HasField("logprobs"):
            output.logprobs.extend(engine_pb2.Logprobs(logprob=-at) for at in range(start, end))
        ended = reply.feed(0, output)
        messages += iter(reply.take, None)
        if ended:
            break
    assert reply.done
    return messages


def play(prepared, token_ids, finish=engine_pb2.FINISH_LENGTH):
    """The whole reply, having checked that token by token gives the same as all at once."""
    whole = join(stream(prepared, token_ids, finish=finish))
    assert join(stream(prepared, token_ids, range(len(token_ids)), finish)) == whole
    return whole


def answer(model, prepared, text):
    """The choice for a scripted text that ends with EOS."""
    return play(prepared, [*ids_of(model, text), model.info.eos_token_ids[0]], engine_pb2.FINISH_STOP).choices[0]
