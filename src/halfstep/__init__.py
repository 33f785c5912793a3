"""The training step of the large frameworks, for any PyTorch model and stock optimizer."""

from . import _pickled
from ._distributed.startup import init
from ._estimate import choose, estimate
from ._muon.optimizer import Muon
from ._muon.with_adamw import muon_with_adamw
from ._optimizer import Optimizer
from ._precision.loss_scale import LossScale

__all__ = ["LossScale", "Muon", "Optimizer", "choose", "estimate", "init", "muon_with_adamw"]

_pickled.serve_earlier_names()
