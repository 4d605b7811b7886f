"""How an optimised stack runs: on its real tokens only, and from CUDA graphs. It knows no library's model."""
