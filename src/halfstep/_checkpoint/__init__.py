"""Checkpoints, and the ways in and out of plain PyTorch. They see only the plan and the store.

The caller has made sure that no round or weight is in flight, and that edits to the weights have been followed.
"""

from .export import Export, export
from .load import load
from .plain import Plain, carry_on
from .save import save
from .stateful import load_state_dict, state_dict
from .stock import load_stock_state_dict

__all__ = [
    "Export",
    "Plain",
    "carry_on",
    "export",
    "load",
    "load_state_dict",
    "load_stock_state_dict",
    "save",
    "state_dict",
]
