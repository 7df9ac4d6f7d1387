"""From logits to tokens: processors, grammars, the draw itself, and logprobs."""
