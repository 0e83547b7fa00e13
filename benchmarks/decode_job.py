"""A job for step.py whose step is one token of Hugging Face's Llama, with its KV cache."""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT, CONTEXT = 32, 160
# The shape of step_job.py's 125m model.
CONFIG = LlamaConfig(
    vocab_size=32000,
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=12,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


def tokens_of(model, device):
    while True:
        tokens, cache = torch.randint(32000, (1, PROMPT), device=device), None
        for _ in range(CONTEXT - PROMPT):
            output = model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            yield tokens.item()


def main(device, _size, mode, _way):
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).to(device).eval()
    print(model.num_parameters(), flush=True)
    tokens = tokens_of(model, device)
    with torch.inference_mode() if mode == "decode_inference_mode" else torch.no_grad():
        for steps in sys.stdin:
            started = time.perf_counter()
            for _ in range(int(steps)):
                next(tokens)
            print(time.perf_counter() - started, 0, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
