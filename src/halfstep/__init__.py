"""The training step of the large frameworks, for any PyTorch model and stock optimizer."""

from . import _pickled
from ._distributed.collectives import init
from ._estimate import estimate
from ._muon.grouping import muon_with_adamw
from ._muon.optimizer import Muon
from ._optimizer import Optimizer
from ._plan.settings import LossScale

__all__ = ["LossScale", "Muon", "Optimizer", "estimate", "init", "muon_with_adamw"]

_pickled.serve_earlier_names()
