"""What the integrations share: a wrapped model under another's DDP, and an end of training with too little room."""

import harness
import pytest
from probed import GRADIENTS, as_launched, plainly, room_for
from probes import one_group, probe, says, warns, wrap
from reference import assert_close, weights


def inside_ddp(_):
    import accelerate as theirs
    from accelerate.state import AcceleratorState
    from lightning.fabric import Fabric

    from halfstep.integrations.accelerate import Accelerator
    from halfstep.integrations.lightning import Strategy

    def prepare(kind, model, optimizer):
        AcceleratorState._reset_state(reset_partial_state=True)
        return kind(cpu=True).prepare(model, optimizer)

    def setup(strategy, model, optimizer):
        fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        return fabric.setup(model, optimizer)

    for give, wrong, right in ((prepare, theirs.Accelerator, Accelerator), (setup, "ddp", Strategy())):
        model, optimizer = give(wrong, model := probe(), opt := wrap(model, precision="fp32"))
        with says("DDP", "integrations.accelerate.Accelerator", "integrations.lightning.Strategy"):
            model(**GRADIENTS).backward()
        opt.zero_grad()
        opt.unwrap()  # or the round that the refused backward began outlives this job
        model, optimizer = give(right, plain := probe(), one_group(plain))
        for _ in range(2):
            model(**GRADIENTS).backward()
            optimizer.step()
        assert_close(weights(plain), plainly())


def test_a_wrapped_model_inside_ddp_is_sent_to_the_integrations(ranks, tmp_path):
    ranks.run(2, as_launched, inside_ddp, tmp_path, timeout=120)


def left_on_the_cpu():
    from halfstep.integrations._wrapping import Wrapping

    model = probe().to(harness.device)
    wrapping = Wrapping(model, one_group(model), {"precision": "bf16"})
    for _ in range(2):
        wrapping.optimizer.minimize(model(**GRADIENTS))
    with room_for(0), warns("move it back"):
        wrapping.release()
    assert_close(dict(model.state_dict()), plainly())
    want = sum((value.bfloat16().float() * GRADIENTS[name]).sum() for name, value in plainly().items())
    assert_close(model.bfloat16().to(harness.device)(**GRADIENTS).cpu(), want)


@pytest.mark.cuda
def test_a_model_that_is_left_on_the_cpu_is_saved_and_evaluated(ranks):
    ranks.run(0, left_on_the_cpu, device="cuda")
