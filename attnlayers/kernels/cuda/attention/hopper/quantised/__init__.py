"""The forward pass with both products in 8 bits."""
