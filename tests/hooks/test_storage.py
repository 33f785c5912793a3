"""By default each parameter keeps the type that it came in."""

import pytest
import torch
from reference import Probe, assert_equal, batch, masters, weights
from small import summary_rows
from torch import nn
from twins import Run, adamw_of, assert_same_result, net

import halfstep

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def mixed():
    model = nn.Sequential(*(nn.Linear(2, 2).to(dtype) for dtype in (FP32, BF16, FP16) * 2))
    model[3:].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("options", "trained", "frozen"),
    [
        ({"precision": "bf16"}, [FP32, BF16, BF16], [FP32, BF16, FP16]),
        ({"precision": "fp16", "moments": "packed", "ema_decay": 0.9}, [FP32, FP16, FP16], [FP32, BF16, FP16]),
        ({"precision": "fp32"}, [FP32] * 3, [FP32] * 3),
        ({"precision": "bf16", "keep_fp32": ["1", "4"]}, [FP32, FP32, BF16], [FP32, FP32, FP16]),
        ({"precision": "bf16", "storage": "master"}, [BF16] * 3, [BF16] * 3),
        ({"precision": "bf16", "autocast": False}, [BF16] * 3, [BF16] * 3),
    ],
    ids=str,
)
def test_types(options, trained, frozen):
    model = mixed()
    before = {name: value.float() for name, value in weights(model[:3]).items()}
    opt = halfstep.Optimizer(model, adamw_of(model), **options)
    assert [layer.weight.dtype for layer in model] == trained + frozen
    assert_equal(masters(opt, model[:3]), before)


class Recurrent(nn.Module):
    """Large enough to be fused, if that were done, and with a layer that is used three times."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inward, self.cell, self.out = nn.Linear(6, 256), nn.Linear(256, 256), nn.Linear(256, 3)

    def forward(self, x):
        hidden = self.inward(x)
        for _ in range(3):
            hidden = self.cell(hidden).tanh()
        return self.out(hidden)


def plain_arithmetic(stage):
    # At stage 3 no cast is cached, so a weight's uses are summed in fp32.
    model = net if stage == 3 else Recurrent
    assert_same_result(lambda run: run.train(1), 1e-7, model=model, precision="bf16", zero_stage=stage)


@pytest.mark.parametrize(("world", "stage"), [(0, 1), (2, 0), (2, 1), (2, 2), (2, 3)])
def test_an_fp32_model_has_plain_autocasts_arithmetic(ranks, world, stage):
    ranks.run(world, plain_arithmetic, stage)


def test_an_autocast_that_spans_steps_sees_the_new_weights():
    inside, outside = (Run(True, precision="bf16") for _ in range(2))
    with torch.autocast("cpu", BF16):
        inside.train(3)
    assert_equal(inside.weights(), outside.train(3).weights())


def test_estimate_and_summary_say_what_16_bit_weights_would_save():
    model = nn.Linear(64, 64, bias=False)
    saving = "storage='master' keeps the weights in 16 bits, and saves 8,192 bytes"
    for options, per_parameter in (({}, 16), ({"moments": "packed"}, 10), ({"offload": True}, 8)):
        assert halfstep.estimate(model, **options).total == per_parameter * 64**2
    assert saving in str(halfstep.estimate(model)) and "master'" not in str(halfstep.estimate(model, storage="master"))
    opt = halfstep.Optimizer(model, adamw_of(model), precision="bf16")
    assert saving in opt.summary() and summary_rows(opt)[0]["masters"] == 0


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_edit_touches_only_its_own_elements_and_a_pruned_weight_is_zero(dtype):
    model = Probe(w=(4,)).to(dtype)
    model.w.data[3] = 0
    opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters(), 1.0), precision=dtype, loss_scale=2**10)
    for _ in range(4):
        opt.minimize(model(w=torch.tensor([2**-14, 2**-14, 2**-14, 2**-30])))
    expected = opt.full_param(model.w)
    assert expected[3] == -(2**-28)
    model.w.data[2:] = expected[2:] = 0
    assert_equal(opt.export()["w"], expected)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_masked_bias_stays_minus_infinity(dtype):
    def model():
        layer = nn.Linear(6, 3).to(dtype)
        nn.init.constant_(layer.bias[:1], -torch.inf)
        return layer

    run = Run(True, model, adamw_of, "bf16", ema_decay=0.5)
    run.opt.minimize(run.model(batch(0)[0]).softmax(-1)[:, 1].sum())
    for exported in (run.opt.export(), run.opt.export(ema=True)):
        assert exported["bias"][0] == -torch.inf and exported["bias"][1:].isfinite().all()


@pytest.mark.parametrize("arrives", [FP32, BF16])
@pytest.mark.parametrize("back", [False, True])
@pytest.mark.parametrize("options", [{}, {"storage": "master"}], ids=str)
def test_after_a_pipeline_has_cast_batch_norm_it_trains_or_the_error_names_the_cast(arrives, back, options):
    run = Run(True, lambda: net(norm=True).to(arrives), precision="bf16", **options).train(1)
    dtypes = [p.dtype for p in run.model.parameters()]
    run.model.to(BF16)
    for p, dtype in zip(run.model.parameters(), dtypes) if back else ():
        p.data = p.data.to(dtype)
    try:
        run.train(1)
    except RuntimeError as error:
        assert "changed after wrapping" in str(error) and "unwrap" in str(error)
        run.opt.unwrap()
        run.wrap()
        run.train(1)
    assert not run.opt.last_step.skipped


@pytest.mark.parametrize("betas", [(0.5, 0.999), "cycled"])
def test_packed_moments_refuse_betas_that_they_cannot_hold(betas):
    def stock(model):
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.999) if betas == "cycled" else betas)
        if betas == "cycled":
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        return optimizer

    with pytest.raises(ValueError, match=r"betas=.*cycle_momentum=False"):
        Run(True, stock=stock, moments="packed")


def test_an_encoder_that_was_evaluated_outside_autocast_still_takes_a_padding_mask():
    def model():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()

    run, mask = Run(True, model, precision="bf16"), torch.tensor([[False, False, True]])
    with torch.no_grad():
        assert run.model(torch.randn(1, 3, 8), src_key_padding_mask=mask)[0, :2].isfinite().all()
    assert torch.backends.mha.get_fastpath_enabled()
