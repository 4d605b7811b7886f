"""The fused attention kernels: what the families share, and a folder for each."""
