"""What the wrapper keeps beside the stock optimizer's state survives a script's or a trainer's changes."""

import copy

import pytest
import torch
from reference import assert_close, assert_equal, batch, mlp, weights
from torch import nn


def averaging_script(folder):
    from accelerate.state import AcceleratorState

    from halfstep.integrations.accelerate import Accelerator

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, halfstep_options={"ema_decay": 0.5})
    model, other = mlp(), mlp(1).requires_grad_(False)
    stock = torch.optim.SGD(model.parameters(), lr=0.1)
    model, other, optimizer = accelerator.prepare(model, other, stock)

    def backward():
        accelerator.backward(model(batch(0)[0]).square().mean())

    backward()
    group = {"params": list(other.requires_grad_().parameters())}
    with pytest.raises(RuntimeError, match="between a backward and its step"):
        optimizer.add_param_group(group)
    optimizer.step()
    optimizer.skip_norm_above = 50.0
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="Save it after the with block"):
        accelerator.save_state(folder)
    before = list(optimizer.export(ema=True).values())
    optimizer.add_param_group(group)
    assert_equal(list(optimizer.export(ema=True).values())[: len(before)], before)
    assert optimizer.skip_norm_above == 50
    backward()
    optimizer.step()
    average = optimizer.export(ema=True)
    accelerator.free_memory()
    assert average
    assert_equal(stock.ema_state_dict, average)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_script_keeps_its_limit_and_ends_with_its_average(ranks, tmp_path):
    ranks.run(0, averaging_script, tmp_path)


def growing_module(folder):
    import lightning.pytorch as pl

    from halfstep.integrations.lightning import Strategy

    class Growing(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
            self.net[:2].requires_grad_(False)

        def training_step(self, x):
            return self.net(x).square().mean()

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.net[1].requires_grad_(True)
            if self.current_epoch == 2:
                self.optimizers().add_param_group({"params": self.net[0].requires_grad_().parameters()})

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net[1:].parameters(), lr=0.01)

    results, start = [], Growing()
    for strategy in ("auto", Strategy()):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options = {"accelerator": "cpu", "devices": 1, "default_root_dir": folder, "accumulate_grad_batches": 2}
        trainer = pl.Trainer(strategy=strategy, max_epochs=3, use_distributed_sampler=False, **options, **quiet)
        trainer.fit(module := copy.deepcopy(start), torch.utils.data.DataLoader(batch(0, rows=8)[1], batch_size=2))
        results.append(weights(module))
    assert_close(*results)


def test_a_lightning_module_unfreezes_and_adds_a_group_while_it_accumulates(ranks, tmp_path):
    ranks.run(1, growing_module, tmp_path)
