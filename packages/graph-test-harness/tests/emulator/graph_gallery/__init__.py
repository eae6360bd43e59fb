"""Small CUDA-graph programs, each with one bug that `fixed=True` repairs.

They are ordinary CUDA code, and end by checking their own numbers. Run one with
`python -m graph_gallery NAME [--fixed] [--emulate]`.
"""

from . import in_capture, in_replay
from .support import GALLERY

__all__ = ["GALLERY", "in_capture", "in_replay"]
