"""Generates with a sparse model on keysieve, and shows which tokens its last step selected.

    python examples/transformers_generate.py

The model is a small DeepSeek-V3.2 with random weights, so it needs no download and its output means nothing.
"""

import torch
from transformers import AutoModelForCausalLM, DeepseekV32Config

from keysieve.integrations.transformers import enable, record

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
config = DeepseekV32Config(
    vocab_size=1000,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=2,
    eos_token_id=None,
    num_attention_heads=8,
    num_key_value_heads=8,
    q_lora_rank=64,
    index_n_heads=32,
    index_topk=16,
)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
prompt = torch.randint(config.vocab_size, (1, 32768 if device == "cuda" else 512), device=device)

enable(model)
with record(model) as selections:
    tokens = model.generate(prompt, max_new_tokens=8)

print(f"After {prompt.shape[1]:,} tokens: {tokens[0, -8:].tolist()}")
for layer, positions in selections.items():
    print(f"Layer {layer} last selected {positions[0, -1].tolist()}")
