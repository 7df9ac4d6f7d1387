"""Tiny random encoders of each family."""

from tests.support.tiny import VOCAB_SIZE, randomize, tiny_tokenizer

_BERT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT,
    "mpnet": _BERT,
    "distilbert": {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
    "modernbert": _BERT | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 12},
}


def encoder(folder, family, auto_class="AutoModel", **settings):
    import transformers

    special = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0) | {"pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, max_position_embeddings=300, **special, **ENCODERS[family], **settings
    )
    model = randomize(getattr(transformers, auto_class).from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    tiny_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    return model.requires_grad_(False)
