"""Builds SmolLM2 from attnlayers' decoder, loads its weights, and generates with a KVCache under each backend.

Then it answers the same prompts in a running batch of two, on a paged cache, which they join and leave one by one.
Needs the `transformers` extra. Exits with 1 unless every token equals that of transformers' eager attention.
"""

import argparse
import math
import sys

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import attnlayers

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a year is a leap year.",
    "I have two eggs, some old bread and half an onion. What can I cook in ten minutes?",
]

# Pieces of Llama's parameter names, and ours.
RENAMED = {
    "model.embed_tokens": "embedding",
    "model.layers": "decoder.layers",
    "model.norm": "decoder.final_norm",
    "o_proj": "out_proj",
    "input_layernorm": "self_attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "ffn",
}


class LanguageModel(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.decoder = attnlayers.TransformerDecoder(
            config.num_hidden_layers,
            config.hidden_size,
            config.num_attention_heads,
            config.intermediate_size,
            cross_attention=False,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            rotary=attnlayers.RotaryEmbedding(config.head_dim, scaling=config.rope_parameters),
            activation=config.hidden_act,
            gated=True,
            norm="rms",
            norm_first=True,
            layer_norm_eps=config.rms_norm_eps,
            bias=False,
        )
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, tokens: Tensor, cache: attnlayers.KVCache, mask: attnlayers.Mask | None = None) -> Tensor:
        """The logits of the token that follows."""
        return self.lm_head(self.decoder(self.embedding(tokens), mask=mask, cache=cache)[:, -1])

    def generate(self, prompts: Tensor, lengths: Tensor, count: int) -> Tensor:
        """The `count` likeliest tokens, one by one, after each of the left-padded prompts."""
        cache = attnlayers.KVCache(prompts.shape[1] + count)
        tokens = [self(prompts, cache, attnlayers.Padding(lengths, side="left")).argmax(1, keepdim=True)]
        while len(tokens) < count:
            tokens.append(self(tokens[-1], cache).argmax(1, keepdim=True))
        return torch.cat(tokens, 1)

    def serve(self, requests: list[tuple[Tensor, int]], places: int, cache: attnlayers.KVCache) -> list[Tensor]:
        """For each prompt, that many tokens. A prompt joins the batch as soon as one of its `places` is free."""
        answers: list[list[Tensor]] = [[] for _ in requests]
        waiting, running = list(range(len(requests))), {}  # the latter maps a place to its request
        self.decoder(self.embedding(requests[0][0].new_empty(places, 0)), cache=cache)  # which sets the batch size
        while waiting or running:
            if waiting and len(running) < places:
                place, request = min(set(range(places)) - running.keys()), waiting.pop(0)
                running[place], stepping, tokens = request, [place], requests[request][0][None]
            else:
                stepping, tokens = list(running), torch.stack([answers[request][-1] for request in running.values()])
            for place, token in zip(
                stepping, self(tokens, cache.select(stepping)).argmax(1, keepdim=True), strict=True
            ):
                answers[running[place]].append(token)
                if len(answers[running[place]]) == requests[running[place]][1]:
                    cache.reset([place])  # which frees its pages
                    del running[place]
        return [torch.cat(answer) for answer in answers]


def from_llama(llama: LlamaForCausalLM) -> LanguageModel:
    weights = llama.state_dict()
    for theirs, ours in RENAMED.items():
        weights = {name.replace(theirs, ours): tensor for name, tensor in weights.items()}
    with torch.device("meta"):
        model = LanguageModel(llama.config)
    model.load_state_dict(weights, assign=True)
    return model.eval()


@torch.no_grad()
def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    available = attnlayers.available_backends(device)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--backend", choices=[*available, "auto"], help="default: each one available here")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate for each prompt")
    arguments = parser.parse_args()

    llama = LlamaForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="eager")
    llama.to(device).generation_config.eos_token_id = None  # so that every answer has the same length
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    prompts, is_token = batch["input_ids"].to(device), batch["attention_mask"].to(device)
    expected = llama.generate(prompts, attention_mask=is_token, max_new_tokens=arguments.tokens, do_sample=False)
    expected = expected[:, prompts.shape[1] :]

    model, failed = from_llama(llama), False
    for backend in [arguments.backend] if arguments.backend else available:
        model.decoder.backend = backend
        tokens = model.generate(prompts, is_token.sum(1), arguments.tokens)
        print(f"{backend:<13} {int((tokens == expected).sum())} of {expected.numel()} tokens equal transformers'")
        failed |= not torch.equal(tokens, expected)

    counts = [max(1, arguments.tokens // 2), arguments.tokens, arguments.tokens]
    requests = [(prompt[real.bool()], count) for prompt, real, count in zip(prompts, is_token, counts, strict=True)]
    capacity = prompts.shape[1] + arguments.tokens
    cache = attnlayers.KVCache(capacity, num_pages=2 * math.ceil(capacity / 16), page_size=16)
    served = torch.cat(attnlayers.optimize(model).serve(requests, 2, cache))
    equal = served == torch.cat([answer[:count] for answer, count in zip(expected, counts, strict=True)])
    print(f"{'paged':<13} {int(equal.sum())} of {equal.numel()} tokens equal transformers', in a running batch")
    failed |= not equal.all()
    for question, answer in zip(QUESTIONS, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True):
        print(f"\n> {question}\n{answer}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
