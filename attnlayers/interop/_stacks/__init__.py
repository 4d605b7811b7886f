"""An adapter for each library's stacks, which tells `optimize` where their blocks, inputs and lengths are."""
