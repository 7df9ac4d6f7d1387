"""A small training loop: the engine samples, transformers takes a gradient step, and the engine gets the new weights.

The reward is for replies with many digits. Each round also prints how far the trainer's logprobs are from the engine's.
"""

import torch
from transformers import AutoModelForCausalLM

from tokenwire import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The answer is"

llm = LLM(MODEL, dtype="float32", max_model_len=64)
policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.SGD(policy.parameters(), lr=3e-3)

for number in range(1, 4):
    params = SamplingParams(n=16, max_tokens=4, ignore_eos=True, logprobs=0, seed=number)
    [result] = llm.generate(PROMPT, params, use_tqdm=False)
    rewards = torch.tensor([float(sum(map(str.isdigit, output.text))) for output in result.outputs])

    tokens = torch.tensor([result.prompt_token_ids + output.token_ids for output in result.outputs])
    start = len(result.prompt_token_ids)
    all_logprobs = policy(tokens).logits[:, start - 1 : -1].log_softmax(-1)
    logprobs = all_logprobs.gather(-1, tokens[:, start:, None]).sum((1, 2))
    gap = (logprobs.detach() - torch.tensor([output.cumulative_logprob for output in result.outputs])).abs().max()
    print(f"round {number}: mean reward {rewards.mean():.2f}, logprobs within {gap:.0e}, weights {result.digest[:8]}")

    # REINFORCE, with the mean reward as its baseline.
    (-(rewards - rewards.mean()) * logprobs).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    llm.update_weights(policy.state_dict())
