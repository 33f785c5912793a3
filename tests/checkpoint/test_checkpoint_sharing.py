"""Checkpoints beside other writers, readers, dead ranks and other people's state."""

import errno
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import halfstep
from halfstep._checkpoint import background
from halfstep._checkpoint.format import reader, writer
from halfstep._cli import main
from halfstep._distributed.collectives import ProcessGroup
from halfstep.integrations._wrapping import Wrapping


def trained(rule=torch.optim.RMSprop, **options):
    model = torch.nn.ParameterList([torch.arange(512.0)])
    opt = halfstep.Optimizer(model, rule(model.parameters()), precision="fp32", **options)
    opt.minimize(model[0].square().sum())
    return model, opt


def after_first(owner, name, action):
    function, actions = getattr(owner, name), [action]

    def patched(*args):
        result = function(*args)
        while actions:
            actions.pop()()
        return result

    return mock.patch.object(owner, name, patched)


def test_a_second_writer_is_refused_until_the_first_has_finished(tmp_path):
    _, opt = trained()

    def refused():
        with pytest.raises(OSError, match="Another job"):
            opt.save(tmp_path)

    with after_first(writer, "write_part", refused):
        opt.save(tmp_path, extra=1)
    assert opt.load(tmp_path) == 1
    opt.save(tmp_path)


def test_without_locks_the_last_writer_wins(tmp_path):
    _, opt = trained()
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks")),
        after_first(writer, "_sync_directory", lambda: opt.save(tmp_path, extra=2)),
        pytest.raises(OSError, match="Another job"),
    ):
        opt.save(tmp_path, extra=1)
    assert opt.load(tmp_path) == 2


def test_a_load_follows_a_save_that_replaces_its_checkpoint(tmp_path):
    _, opt = trained()
    opt.save(tmp_path, extra=1)
    with after_first(reader, "read_index", lambda: opt.save(tmp_path, extra=2)):
        assert opt.load(tmp_path) == 2


def test_training_goes_on_after_a_load_under_inference_mode(tmp_path):
    model, opt = trained()
    opt.save(tmp_path)
    with torch.inference_mode():
        opt.load(tmp_path)
    assert not opt.minimize(model[0].sum()).skipped


def test_inspect_finds_a_trainers_checkpoint_or_names_save_every(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").touch()
    assert main(["inspect", str(tmp_path)]) == 2 and "--save-every" in capsys.readouterr().err
    trained()[1].save(tmp_path / "checkpoint-2/halfstep")
    assert main(["inspect", str(tmp_path / "checkpoint-2")]) == 0


class KeepsAScale(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["scale"] = p.grad.abs().max()


def on_two_ranks(path):
    with pytest.raises(ValueError, match=r"'scale'.*update_scope='parameter'"):
        trained(KeepsAScale, update_scope="element")
    _, opt = trained(KeepsAScale, update_scope="parameter")
    with mock.patch.object(writer, "make_directory", wraps=writer.make_directory) as made:
        opt.save(path)
    assert made.called
    opt.load(path)
    model = torch.nn.Linear(1, 1)
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    dist.group.WORLD.get_group_store().set_timeout(timeout)  # as init_process_group does for a store that it makes
    group = Wrapping(model, torch.optim.SGD(model.parameters()), {"precision": "fp32"}).host_group
    assert group._get_backend(torch.device("cpu")).options._timeout == timeout
    if dist.get_rank() == 0:
        with mock.patch.object(background, "default_timeout", return_value=timedelta(seconds=0.05)):
            group = background.StoreGroup(ProcessGroup((0, 1), 0), "alone")
        with pytest.raises(TimeoutError, match="died"):
            group.gather_objects(None)


def test_uneven_state_directories_and_timeouts_on_two_ranks(ranks, tmp_path):
    ranks.run(2, on_two_ranks, tmp_path)
