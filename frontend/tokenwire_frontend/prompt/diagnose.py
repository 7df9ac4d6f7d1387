"""What is wrong with a template for this model. Start-up logs it, and `tokenwire template check` fails on it."""

from collections.abc import Collection

from tokenwire_frontend.prompt.encoder import TextEncoder
from tokenwire_frontend.prompt.templates import ChatTemplate


def diagnose(template: ChatTemplate, eos_token_ids: Collection[int], encoder: TextEncoder) -> dict[str, str]:
    """Warnings by kind."""
    capabilities, name = template.capabilities, f"the chat template ({template.identity.source})"
    found = {}
    if capabilities.failure:
        found["render"] = f"{name} cannot render a lone user message: {capabilities.failure}"
    if capabilities.generation_prompt == "never":
        found["generation-prompt"] = (
            f"{name} ignores add_generation_prompt, so prompts lack the opening of the assistant's turn and replies "
            "may start with a role header. End it with {% if add_generation_prompt %}...{% endif %}, "
            "and pass it as --chat-template"
        )
    elif capabilities.generation_prompt == "always":
        found["generation-prompt"] = (
            f"{name} ignores add_generation_prompt. Its prompts always end where the assistant's text starts, "
            "so this matters only to requests that set it to false"
        )
    if capabilities.turn_end is not None:
        first = encoder.encode(capabilities.turn_end)[:1]
        if not first or first[0] not in eos_token_ids:
            token = encoder.tokenizer.get_added_tokens_decoder().get(first[0]) if first else None
            if token:
                ending = f"{token.content!r} (id {first[0]}), which is not a stop token"
                fix = f"Add {first[0]} to eos_token_id in generation_config.json"
            else:
                ending = f"{capabilities.turn_end[:40]!r}, which is plain text to this tokenizer and not a stop token"
                fix = "Use a template made for this tokenizer, or send that text as `stop`"
            found["stop-token"] = (
                f"{name} ends turns with {ending} (EOS ids: {sorted(eos_token_ids)}), "
                f"so replies may run past their end. {fix}"
            )
    return found
