"""Runs the pretrained all-MiniLM-L6-v2 on attnlayers' encoder, and compares each backend with transformers.

Needs the `transformers` extra. Exits with 1 if any sentence's embedding has a cosine under 0.9999, or under 0.999 with
`cutlass_8bit`.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, BertModel

import attnlayers

MIN_COSINE, MIN_LOSSY_COSINE = 0.9999, 0.999

SENTENCES = [
    "Thanks!",
    "The ferry was cancelled because of the storm.",
    "Bad weather kept the boat in the harbour all day.",
    "How long should bread dough rise in a cold kitchen?",
    "She tuned the cello, opened the score and waited for the hall to fall quiet.",
    "Our train leaves Zürich at 6:42, so we should be on platform 9 by half past six.",
    "The patch halves the memory that the server needs, but nobody has tried it under real load yet.",
    # Long enough to span more than one tile of a fused kernel.
    "When the old bridge closed for repairs in March, the town expected a few weeks of slow traffic. Instead the "
    "engineers found that the river had been washing gravel from under the middle pier for decades, and the work "
    "stretched through the summer and into the autumn. Children from the east bank went to school by boat. The baker, "
    "who had always delivered by van, bought a bicycle with a large basket and took the footpath over the weir. Two "
    "cafés opened beside the landing stage, and a retired teacher began to give talks about local birds to the people "
    "waiting there. By the time the mayor cut the ribbon in November, a petition to keep the ferry running had "
    "gathered more signatures than the town has households, and the council agreed to pay for it for another year.",
]

# Our name for each part of a block, and BERT's.
BERT_NAMES = {
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "self_attn_norm": "attention.output.LayerNorm",
    "ffn.up_proj": "intermediate.dense",
    "ffn.down_proj": "output.dense",
    "ffn_norm": "output.LayerNorm",
}


def encoder_from(bert: BertModel) -> attnlayers.TransformerEncoder:
    config, weights = bert.config, bert.state_dict()
    encoder = attnlayers.TransformerEncoder(
        config.num_hidden_layers,
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        activation=config.hidden_act,
        layer_norm_eps=config.layer_norm_eps,
    )
    encoder.load_state_dict(
        {
            f"layers.{index}.{ours}.{kind}": weights[f"encoder.layer.{index}.{theirs}.{kind}"]
            for index in range(config.num_hidden_layers)
            for ours, theirs in BERT_NAMES.items()
            for kind in ("weight", "bias")
        }
    )
    return encoder.eval()


def mean_pool(tokens: Tensor, is_token: Tensor) -> Tensor:
    return (tokens.float() * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)


@torch.no_grad()
def main() -> int:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    available = attnlayers.available_backends(device, lossy=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--backend", choices=[*available, "auto"], help="default: each one available here")
    arguments = parser.parse_args()

    bert = BertModel.from_pretrained(arguments.model, dtype=torch.float32).to(device).eval()
    batch = AutoTokenizer.from_pretrained(arguments.model)(SENTENCES, padding=True, return_tensors="pt").to(device)
    expected = mean_pool(bert(**batch).last_hidden_state, batch.attention_mask)

    encoder = encoder_from(bert).to(device, dtype)
    x = bert.embeddings(input_ids=batch.input_ids).to(dtype)
    lengths = batch.attention_mask.sum(1)
    print(f"{len(SENTENCES)} sentences of {lengths.min()} to {lengths.max()} tokens, {dtype} on {device}")
    print("Minimum cosine with transformers' float32 embeddings:")

    failed = False
    for backend in [arguments.backend] if arguments.backend else available:
        encoder.backend = backend
        embeddings = mean_pool(encoder(x, mask=attnlayers.Padding(lengths, lengths)), batch.attention_mask)
        cosine = F.cosine_similarity(embeddings.double(), expected.double()).min().item()
        least = MIN_LOSSY_COSINE if backend == "cutlass_8bit" else MIN_COSINE
        is_close = cosine >= least
        print(f"{backend:<13} {cosine:.8f}" + ("" if is_close else f"  FAILED: under {least}"))
        failed |= not is_close
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
