"""Runs the engine inside a script, as vLLM's LLM class does."""

from tokenwire import LLM, SamplingParams, StructuredOutputsParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512)

for result in llm.generate(["The capital of France is", "Water boils at"], SamplingParams(temperature=0, max_tokens=8)):
    print(f"{result.prompt}{result.outputs[0].text}")

yes_or_no = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["Yes", "No"]))
[result] = llm.chat([{"role": "user", "content": "Is the sky blue?"}], yes_or_no)
print(result.outputs[0].text)
