"""What some transformers models pass to their attention function, and we do not take."""

FOREIGN_ARGUMENTS = {
    "indices": "its own choice of keys for each query",
    "block_indices": "its own choice of key blocks for each query",
    "sinks": "a sink logit for each query",
    "read_index": "the pages of a paged cache",
}
