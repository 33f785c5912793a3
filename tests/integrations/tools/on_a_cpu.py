"""A plugin for axolotl: what it needs to run on a CPU, and to give the same numbers twice."""

import os
import signal
import time
from unittest import mock

import torch
from axolotl.integrations.base import BasePlugin
from transformers import TrainerCallback


class Plugin(BasePlugin):
    def get_training_args(self, cfg):
        return {"use_cpu": True}

    def load_datasets(self, cfg, preprocess=False):
        if not (cfg.halfstep and cfg.halfstep.get("zero_stage") == 3):  # then halfstep's plugin must see to it
            cfg.device_map = None

    def pre_lora_load(self, cfg, model):
        torch.manual_seed(0)

    def add_callbacks_post_trainer(self, cfg, trainer):
        if "NO_ROOM" in os.environ:  # so that the model stays sharded after training
            mock.patch("halfstep.integrations._wrapping._free_bytes", return_value=0).start()
        return [CtrlC(trainer)] if "CTRL_C" in os.environ else []


class CtrlC(TrainerCallback):
    """Reaches the launcher, as from a terminal, between the micro-batches of the third step."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_substep_end(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == 0:
            os.kill(os.getppid(), signal.SIGINT)
            while not self.trainer._interrupted:
                time.sleep(0.01)
