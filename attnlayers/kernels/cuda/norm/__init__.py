"""The LayerNorm of a residual sum, for inference in an optimised stack."""
