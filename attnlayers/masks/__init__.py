"""What each query may see."""

from ._base import Mask
from ._block_sparse import BlockSparse
from ._lengths import Packed, Padding
from ._positions import Causal, Chunked, Global, Window

__all__ = ["BlockSparse", "Causal", "Chunked", "Global", "Mask", "Packed", "Padding", "Window"]
