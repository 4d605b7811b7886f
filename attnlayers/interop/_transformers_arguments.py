"""How transformers' models find their attention function, and what some pass to it that we do not take."""

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
FOREIGN_ARGUMENTS = {
    "indices": "its own choice of keys for each query",
    "block_indices": "its own choice of key blocks for each query",
    "sinks": "a sink logit for each query",
    "read_index": "the pages of a paged cache",
}
