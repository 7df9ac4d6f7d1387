"""What a request for beam search may hold, and what each of its rounds asks of a backend."""

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.generation_config import NUMBERS

_MAX_LENGTH_PENALTY = 10
# Beams are ranked by the model's own logprobs, so nothing that bans or forces tokens could be kept.
_REFUSED = (
    *("structured_outputs", "logit_bias", "bad_words", "allowed_token_ids", "logits_processors"),
    *("prompt_logprobs", "logprob_token_ids"),
)


def resolve_beam_search(sampling: pb.Sampling, given: pb.Sampling, notes: Notes) -> None:
    """`given` is the request's own, and `sampling` has the defaults too."""
    penalty = sampling.length_penalty if sampling.HasField("length_penalty") else 1.0
    if not sampling.use_beam_search:
        if penalty not in (0, 1):
            message = "length_penalty was left out: it applies only to beam search"
            notes.add(NoteKind.IGNORED_FIELD, "length_penalty", message)
        sampling.ClearField("length_penalty")
        sampling.ClearField("use_beam_search")
        return
    if not abs(penalty) <= _MAX_LENGTH_PENALTY:
        message = f"length_penalty must be from -{_MAX_LENGTH_PENALTY} to {_MAX_LENGTH_PENALTY}, not {penalty:g}"
        raise RequestError(message, field="length_penalty")
    sampling.length_penalty = penalty
    for field, _ in sampling.ListFields():
        if field.name in _REFUSED:
            raise _conflict(field.name)
    if sampling.HasField("max_tokens") and not sampling.max_tokens:
        raise RequestError("max_tokens must be 1 or more with use_beam_search", field="max_tokens")
    for name, (default, _, _) in NUMBERS.items():
        if getattr(given, name) > 0 and getattr(given, name) != default:
            message = f"{name} was left out: beam search ranks by the model's own logprobs"
            notes.add(NoteKind.IGNORED_FIELD, name, message)
        setattr(sampling, name, default)
    sampling.temperature = 0


def ask_for_candidates(out: engine_pb2.Sampling, width: int, info: engine_pb2.EngineInfo) -> None:
    """Asks for so many of the likeliest tokens that `width` of them end no beam. `stop_token_ids` gets all that do."""
    if out.HasField("grammar"):
        raise _conflict("tool_choice")
    out.stop_token_ids[:] = {*out.stop_token_ids, *(() if out.ignore_eos else info.eos_token_ids)}
    most = min(limits.MAX_LOGPROBS, info.vocab_size) - len(out.stop_token_ids)
    if width > most:
        raise RequestError(f"n must be at most {most} with use_beam_search and these stop tokens", field="n")
    out.logprobs, out.min_tokens = max(out.logprobs, width + len(out.stop_token_ids)), 0


def _conflict(field: str) -> RequestError:
    return RequestError(f"{field} cannot be combined with use_beam_search: remove one of them", field=field)
