"""Read a sharded training checkpoint as a Hugging Face model. ckptfs-python(7) is the manual."""

from ._commands import diff, export, info, verify
from ._errors import Error, IncompleteError, UsageError
from ._library import VERSION as __version__
from ._load_into import LoadResult, load_into
from ._mount import mount
from ._pretrained import from_pretrained
from ._tensors import TensorFile, TensorSlice, load_state_dict, open

__all__ = [
    "Error",
    "IncompleteError",
    "LoadResult",
    "TensorFile",
    "TensorSlice",
    "UsageError",
    "__version__",
    "diff",
    "export",
    "from_pretrained",
    "info",
    "load_into",
    "load_state_dict",
    "mount",
    "open",
    "verify",
]
