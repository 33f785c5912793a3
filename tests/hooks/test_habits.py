"""Each habit of a PyTorch loop works, or fails with a message that says what to call instead."""

import copy
import pickle
from collections import defaultdict
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from probes import ProbePair, probe
from reference import Probe, assert_close, assert_equal, batch, exact_gradient, masters, mlp, stock_step, weights
from small import NARROW
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import halfstep

SHAPES = {"a": (6, 5), "b": (9,), "c": (40,)}


class Run:
    """A wrapped model in bf16 beside a plain one in one process. Gradients are exact, so the two must agree."""

    def __init__(self, stage, frozen=(), held=SHAPES, **settings):
        self.model, self.plain = self.models = Probe(**SHAPES), Probe(**SHAPES)
        for model in self.models:
            for name in frozen:
                model.get_parameter(name).requires_grad_(False)
        self.inner, self.stock = (
            torch.optim.SGD([model.get_parameter(name) for name in held], lr=0.1, momentum=0.9) for model in self.models
        )
        self.settings = {"precision": "bf16", "zero_stage": stage, "bucket_mb": 1e-4} | settings
        self.opt, self.calls = halfstep.Optimizer(self.model, self.inner, **NARROW | self.settings), 0

    def loss(self):
        """This rank's loss. The plain model's, over all ranks, is backpropagated here."""
        self.calls += 1
        given = [{n: exact_gradient(s, self.calls, r, i) for i, (n, s) in enumerate(SHAPES.items())} for r in (0, 1)]
        (sum(self.plain(**gradients) for gradients in given) / 2).backward()
        return self.model(**given[dist.get_rank()])

    def step(self, max_norm=None):
        self.opt.step()
        assert self.opt.last_step.grad_norm == pytest.approx(stock_step(self.stock, max_norm), rel=1e-5)
        for group, stock_group in zip(self.opt.param_groups, self.stock.param_groups, strict=True):
            for p, expected in zip(group["params"], stock_group["params"], strict=True):
                assert_close(self.opt.full_param(p), expected.detach())
        self.opt.check_replicas()

    def train(self, steps=2):
        for _ in range(steps):
            self.opt.backward(self.loss())
            self.step()
        return self

    def wrap_again(self):
        self.opt = halfstep.Optimizer(self.model, self.inner, **NARROW | self.settings)

    def round_plain(self, name):
        """Wrapping casts what it does not train, and keeps no master for it."""
        p = self.plain.get_parameter(name)
        p.data = p.data.bfloat16().float()


def the_plain_loop(stage):
    run = Run(stage)
    for _ in range(2):
        run.opt.zero_grad()
        run.loss().backward()
        run.step()
    run = Run(stage, precision="fp16", loss_scale=64)
    run.loss().backward()
    with pytest.raises(RuntimeError, match=r"opt.backward\(loss\), or opt.scale"):
        run.opt.step()
    run.stock.zero_grad()
    run.opt.scale(run.loss()).backward()
    run.step()
    run.train(1)


def editing_param_groups(stage):
    run = Run(stage).train()
    for optimizer, lr in ((run.opt, 0.5), (run.inner, 0.02)):
        optimizer.param_groups[0]["lr"] = run.stock.param_groups[0]["lr"] = lr
        run.train(1)
    run.opt.backward(run.loss())
    removed = run.opt.param_groups[0]["params"].pop()
    with pytest.raises(RuntimeError, match=r"opt.unwrap\(\)"):
        run.opt.step()
    run.opt.param_groups[0]["params"].append(removed)
    run.step()


def zero_grad_on_the_model_or_the_stock_optimizer(stage):
    run = Run(stage)
    for owner in (run.model, run.inner, run.opt):
        for set_to_none in (True, False):
            run.opt.backward(run.loss())
            owner.zero_grad(set_to_none)
            run.plain.zero_grad()
            run.train(1)


def loading_weights_after_wrapping(stage):
    run = Run(stage).train()
    for model in run.models:
        model.load_state_dict(Probe(7, **SHAPES).state_dict())
    assert_equal(masters(run.opt, run.model), weights(run.plain))
    run.train()
    with pytest.raises(RuntimeError, match="Leave assign out"):
        run.model.load_state_dict(other := Probe(8, **SHAPES).state_dict(), assign=True)
    run.train(1)
    for model in run.models:
        model.load_state_dict(dict(other))  # the refused call has marked the state dict itself
    run.train(1)
    run.opt.unwrap()
    for model in run.models:
        model.load_state_dict(Probe(9, **SHAPES).state_dict(), assign=True)
    run.inner, run.stock = (torch.optim.SGD(model.parameters(), lr=0.1) for model in run.models)
    run.wrap_again()
    run.train(1)


def editing_weights(stage):
    def follow(name):
        """Edited elements keep their low bits: up to half a unit in the last place of 0.5."""
        master = run.opt.full_param(run.model.get_parameter(name))
        assert (master - 0.5).abs().max() <= 2**-9
        run.plain.get_parameter(name).data.copy_(master)
        run.train(1)

    run = Run(stage).train()
    nn.init.constant_(run.model.a, 0.5)
    follow("a")
    run.model.b.data.fill_(0.5)
    follow("b")


def freezing_and_unfreezing(stage):
    run = Run(stage).train()
    for trainable in (False, True):
        for model in run.models:
            model.b.requires_grad_(trainable)
        run.train()


def unfreezing_what_was_wrapped_frozen(stage):
    run = Run(stage, frozen=["b"])
    run.round_plain("b")
    run.train()
    for model in run.models:
        model.b.requires_grad_()
    run.train()


def adding_a_group(stage):
    run = Run(stage, frozen=["b"], held="ac").train()
    run.round_plain("b")
    for model, optimizer in zip(run.models, (run.inner, run.stock)):
        optimizer.add_param_group({"params": [model.b.requires_grad_()], "lr": 0.3})
    with pytest.raises(RuntimeError, match=r"groups were added.*opt.unwrap\(\)"):
        run.opt.step()
    run.opt.unwrap()
    run.wrap_again()
    run.train()


def tensor_hooks(stage):
    run, seen = Run(stage), []
    for model in run.models:
        model.a.register_hook(lambda grad: grad * (torch.arange(5) > 1))
    run.model.b.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.shape))
    run.train()
    assert seen == [SHAPES["b"]] * 2


def using_the_values_of_p_grad(stage):
    run = Run(stage)
    run.opt.backward(run.loss())
    uses = [
        lambda: run.model.a.grad.norm(),
        lambda: run.model.a.grad.data.mul_(2),
        lambda: dist.all_reduce(run.model.a.grad),
    ]
    for use in uses:
        with pytest.raises(RuntimeError, match=r"opt.full_grad\(p\).*clip_grad_norm_"):
            use()
    assert_close(run.opt.full_grad(run.model.a), run.plain.a.grad)
    assert run.opt.grad_norms()["a"] == pytest.approx(run.plain.a.grad.norm().item())
    run.opt.clip_grad_norm(0.5)
    run.step(0.5)


def autograd_grad(stage):
    run, given = Run(stage), exact_gradient(SHAPES["a"], 99)
    run.opt.backward(run.loss(), sync=False)
    (grad,) = torch.autograd.grad(run.model(a=given), [run.model.a])
    assert_equal(grad.float(), given)
    run.train(1)


def activation_checkpointing(stage):
    for reentrant in (False, True):
        finals = []
        for call in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):  # noqa: B023
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            opt = halfstep.Optimizer(
                model, optimizer, precision="bf16", storage="master", zero_stage=stage, bucket_mb=2e-4
            )
            for step in range(2):
                x, y = batch(step, dist.get_rank())
                with opt.autocast():
                    out = call(model[3:], call(model[:3], x.requires_grad_()))
                opt.minimize(mse_loss(out.float(), y))
            finals.append(masters(opt, model))
        assert_equal(*finals)


def using_the_stock_optimizer(stage):
    run = Run(stage)
    run.opt.backward(run.loss())
    for name, args in (("step", ()), ("state_dict", ()), ("load_state_dict", (run.stock.state_dict(),))):
        with pytest.raises(RuntimeError, match=rf"Call {name}\(\) on the halfstep.Optimizer"):
            getattr(run.inner, name)(*args)
    run.step()
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(RuntimeError, match=r"opt.save\(path\)"):
            duplicate(run.opt)


def reading_the_state(stage):
    run = Run(stage).train(1)
    want = run.stock.state[run.plain.a]
    with pytest.raises(KeyError, match=r"full_state\(p\).*state_dict\(\) or unwrap\(\)"):
        run.opt.state[run.model.a]
    assert_close(run.opt.full_state(run.model.a), want)
    run.opt.unwrap()
    assert_close(run.inner.state[run.model.a], want)
    run.wrap_again()
    run.train(1)


def step_hooks_and_closures(stage):
    run, seen = Run(stage), []
    run.opt.register_step_pre_hook(lambda *_: seen.append("wrapper"))
    run.inner.register_step_post_hook(lambda *_: seen.append("stock"))
    loss = run.loss()
    assert run.opt.step(lambda: (run.opt.backward(loss), loss)[1]) is loss
    stock_step(run.stock)
    run.train(1)
    assert seen == ["wrapper", "stock"] * 2


def step_hooks_that_edit_weights(stage):
    def clamp(optimizer, *_):
        with torch.no_grad():
            optimizer.param_groups[0]["params"][0][:2].fill_(0.25)

    rules = {torch.optim.SGD: {"lr": 0.1}, torch.optim.RMSprop: {}, torch.optim.LBFGS: {"max_iter": 1}}
    for (rule, options), when, precision in product(rules.items(), ("pre", "post"), ("fp32", "fp16")):
        if rule is torch.optim.LBFGS and stage:
            continue
        model, plain = Probe(**SHAPES), Probe(**SHAPES)
        inner, stock = (rule(one.parameters(), **options) for one in (model, plain))
        for optimizer in (inner, stock):
            getattr(optimizer, f"register_step_{when}_hook")(clamp)
        opt = halfstep.Optimizer(model, inner, precision=precision, storage="master", zero_stage=stage, loss_scale=None)
        given = {name: exact_gradient(shape, 1) for name, shape in SHAPES.items()}
        for one, optimizer in ((model, opt), (plain, stock)):
            optimizer.step(partial(backpropagated, one, given))
        assert_close(masters(opt, model), weights(plain))


def backpropagated(model, given):
    (loss := model(**given)).backward()
    return loss


def writing_a_gradient_back(stage):
    run = Run(stage, precision="fp32")
    run.opt.backward(run.loss())
    run.model.a.grad = run.opt.full_grad(run.model.a) / 2
    run.plain.a.grad /= 2
    run.step()
    run = Run(stage, precision="fp32", loss_scale=64)
    for backward in (lambda loss: run.opt.scale(loss).backward(), lambda loss: run.opt.backward(loss, weight=3)):
        backward(run.loss())
        run.model.a.grad = run.opt.full_grad(run.model.a)
        with pytest.raises(RuntimeError, match=r"p.grad was replaced.*register_hook"):
            run.opt.step()
        run.stock.zero_grad()
        run.train(1)


def resetting_the_state(stage):
    run = Run(stage).train()
    for optimizer in (run.opt, run.inner):
        with pytest.raises(RuntimeError, match="loading a fresh optimizer's state dict"):
            optimizer.state.clear()
        with pytest.raises(KeyError, match="loading a fresh optimizer's state dict"):
            optimizer.state.pop(run.model.a, None)
        with pytest.raises(RuntimeError, match="loading a fresh optimizer's state dict"):
            optimizer.state = defaultdict(dict)
            run.opt.step()
    run.stock.state.clear()
    run.opt.load_state_dict(run.stock.state_dict())
    run.train()


def loading_a_loss_scale_under_gradients(stage):
    run = Run(stage, precision="fp16", loss_scale=8).train(1)
    saved = run.opt.state_dict()
    run.opt.backward(run.model(a=1.0))
    with pytest.raises(RuntimeError, match=r"zero_grad\(\) first"):
        run.opt.load_state_dict(saved)
    run.opt.zero_grad()
    run.opt.load_state_dict(saved)
    run.train(1)


def torchs_state_dict_helpers(stage):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    run = Run(stage).train(1)
    with pytest.raises(RuntimeError, match="without get_state_dict"):
        get_state_dict(run.model, run.opt)
    run.train(1)


def a_gradient_scaler(stage):
    run, scaler = Run(stage), torch.amp.GradScaler("cpu")
    scaler.scale(run.loss()).backward()
    with pytest.raises(RuntimeError, match=r"p.grad is a placeholder"):
        scaler.step(run.opt)


def changes_on_one_rank_only(stage):
    run = Run(stage).train(1)
    saved = run.opt.state_dict()
    changes = (
        lambda: run.opt.param_groups[0].update(lr=0.3),
        lambda: run.opt.load_state_dict(run.stock.state_dict()),
    )
    for change in changes:
        if dist.get_rank() == 0:
            change()
        with pytest.raises(RuntimeError, match=r"Ranks would update 'a' differently.*alike on every rank"):
            run.opt.minimize(run.loss())
        if dist.get_rank() == 1:
            change()
        run.stock.param_groups[0]["lr"] = run.opt.param_groups[0]["lr"]
        run.step()
    dist.all_gather_object(losses := [None, None], run.opt.last_step.loss)
    assert losses[0] == losses[1]  # so a schedule may go by it
    run.opt.load_state_dict(run.opt.state_dict() if dist.get_rank() else saved)
    run.opt.param_groups[0]["lr"] = 0.3
    with pytest.raises(RuntimeError, match="only some loaded a state dict"):
        run.opt.minimize(run.loss())


def different_questions_on_different_ranks(stage):
    run, rank = Run(stage), dist.get_rank()
    run.opt.backward(run.loss())
    own = (run.model.a, run.model.b)[rank]
    for pattern, question in {
        r"full_grad\(a\) while rank 1 is in full_grad\(b\)": lambda: run.opt.full_grad(own),
        r"full_param\(a\) while rank 1 is in full_param\(b\)": lambda: run.opt.full_param(own),
        r"clip_grad_norm\(1.0.*clip_grad_norm\(2.0": lambda: run.opt.clip_grad_norm(1 + rank),
        r"check_replicas while rank 1 is in export": (run.opt.check_replicas, run.opt.export)[rank],
    }.items():
        with pytest.raises(RuntimeError, match=pattern):
            question()
    run.step()


def leaving_a_parameter_out(stage):
    run = Run(stage, held="ac").train()
    with pytest.raises(RuntimeError, match=r"'b' is in no parameter group.*freeze it"):
        run.model.b.grad.norm()
    assert Run(stage, frozen=["b"], held="ac").train().model.b.grad is None


def a_running_average_in_frozen_weights(stage):
    for settings in ({"storage": "auto"}, {"keep_fp32": ["b"]}):
        run = Run(stage, frozen=["b"], **settings)
        for _ in range(3):
            for model in run.models:
                model.b.lerp_(torch.ones_like(model.b), 1e-3)
            run.train(1)


def a_loss_of_one_element_with_its_gradient(stage):
    run = Run(stage)
    run.opt.backward(run.loss().reshape(1), gradient=torch.tensor([2.0]))
    for p in run.plain.parameters():
        p.grad *= 2
    run.step()


def wrapping_twice(stage):
    run = Run(stage).train(1)
    for optimizer in (run.inner, run.opt, torch.optim.Adam(run.model.parameters())):
        with pytest.raises(ValueError, match=r"already wrapped.*unwrap\(\)"):
            halfstep.Optimizer(run.model, optimizer, precision="bf16", storage="master")
    run.train(1)


def casting_the_model_after_wrapping(stage):
    run = Run(stage).train(1)
    run.model.to("cpu")
    run.train(1)
    run.model.float()
    with pytest.raises(RuntimeError, match=r"before wrapping, or after opt.unwrap\(\)"):
        run.opt.minimize(run.loss())


def own_collectives_between_backward_and_step(stage):
    run = Run(stage)
    for _ in range(2):
        run.opt.backward(run.loss())
        total = torch.tensor(1.0 + dist.get_rank())
        dist.all_reduce(total)
        assert total == 3
        run.step()


HABITS = [
    the_plain_loop,
    editing_param_groups,
    zero_grad_on_the_model_or_the_stock_optimizer,
    loading_weights_after_wrapping,
    editing_weights,
    freezing_and_unfreezing,
    unfreezing_what_was_wrapped_frozen,
    adding_a_group,
    tensor_hooks,
    using_the_values_of_p_grad,
    autograd_grad,
    activation_checkpointing,
    using_the_stock_optimizer,
    reading_the_state,
    step_hooks_and_closures,
    step_hooks_that_edit_weights,
    writing_a_gradient_back,
    resetting_the_state,
    loading_a_loss_scale_under_gradients,
    torchs_state_dict_helpers,
    a_gradient_scaler,
    changes_on_one_rank_only,
    different_questions_on_different_ranks,
    leaving_a_parameter_out,
    a_running_average_in_frozen_weights,
    a_loss_of_one_element_with_its_gradient,
    wrapping_twice,
    casting_the_model_after_wrapping,
    own_collectives_between_backward_and_step,
]


def at_every_stage(habit):
    for stage in (0, 1, 2):
        habit(stage)


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_works_or_says_what_to_call_instead(ranks, habit):
    ranks.run(2, at_every_stage, habit)


def already_parallel():
    replicated = nn.parallel.DistributedDataParallel(plain := probe())
    for model in (replicated, nn.Sequential(replicated)):
        with pytest.raises(ValueError, match=r"is inside DistributedDataParallel.*Pass the plain model"):
            halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="bf16", storage="master")
    del model, replicated
    ProbePair(plain).train()


def test_a_model_inside_ddp_is_refused(ranks):
    ranks.run(2, already_parallel)
