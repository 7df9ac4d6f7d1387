"""Runs a schema's grammar in llguidance over single bytes, with no model and no server."""

import functools
import itertools
import json

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tokenwire._common.notes import NoteKind, Notes
from tokenwire_frontend.output.validator import find_fault
from tokenwire_frontend.prompt.schema import SchemaCompiler, json_rules

_EOS = 256
_ENDINGS = b'"]}'


@functools.cache
def _bytes_tokenizer():
    return LLTokenizer("byte")


class SchemaGrammar:
    def __init__(self, schema):
        self.compiled = SchemaCompiler(Notes()).compile(json.dumps(schema), "field", "it")
        self.unenforced = [text.split()[0] for kind, text in self.compiled.notes if kind is NoteKind.UNENFORCED_SCHEMA]
        lark = "\n".join(["start: answer", *json_rules("answer", self.compiled.enforced)])
        self._matcher = LLMatcher(_bytes_tokenizer(), lark, log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def allows(self, value):
        """In some order of its properties, since a grammar fixes one."""
        return any(map(self.allows_text, itertools.islice(_spellings(value), 200)))

    def allows_text(self, text):
        matcher, ids = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def passes_check(self, text):
        return self.compiled.check is None or find_fault(self.compiled.check, text) is None

    def sample(self, rng, most=600):
        """What a model that picks any allowed byte writes, or None if it runs on. A dead end fails."""
        matcher, written = self._matcher.deep_copy(), bytearray()
        while len(written) < most:
            options = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            assert not matcher.is_error(), (written, matcher.get_error())
            if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.2):
                return written.decode()
            options = [id for id in options if id < _EOS]
            if not options:
                assert matcher.is_accepting(), written
                return written.decode()
            liked = [id for id in options if 32 < id < 127]
            endings = [id for id in _ENDINGS if id in options]
            written.append(rng.choice(endings if endings and rng.random() < 0.3 else liked or options))
            assert matcher.consume_token(written[-1]), (written, matcher.get_error())
        return None


def _spellings(value):
    if isinstance(value, list):
        for items in itertools.product(*map(_spellings, value)):
            yield f"[{','.join(items)}]"
    elif isinstance(value, dict):
        for names in itertools.permutations(value):
            for members in itertools.product(*(_spellings(value[name]) for name in names)):
                keys = (json.dumps(name, ensure_ascii=False) for name in names)
                yield "{" + ",".join(f"{key}:{member}" for key, member in zip(keys, members, strict=True)) + "}"
    else:
        yield json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)
