"""The kernels of the int8 product."""
