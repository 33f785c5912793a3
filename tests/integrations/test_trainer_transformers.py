"""halfstep's Trainer beside the stock one, on real ranks."""

import ast
import copy
import importlib
import os
import shutil
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from probes import says
from safetensors.torch import load_file
from scripted import has_low_bits, reset_accelerate
from small import NARROW

import halfstep


def start():
    """Imports are slow, so only ranks make them."""
    import transformers

    from halfstep.integrations.transformers import Trainer

    reset_accelerate()
    return transformers.Trainer, Trainer


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))


def samples(count):
    """With different numbers of labels, so that a mean of means would show."""
    ids = torch.randint(8, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(8) < i % 6, -100)} for i, x in enumerate(ids)]


def build(kind, folder, model=None, keywords=None, **changes):
    """On 2 ranks an epoch has two windows of two micro-batches, and a short one."""
    import transformers
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    settings = dict(
        output_dir=str(folder),
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        warmup_steps=1,
        weight_decay=0.1,
        adam_epsilon=1e-4,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        disable_tqdm=True,
        report_to=[],
    )
    args = transformers.TrainingArguments(**settings | changes)
    trainer = kind(model or llama(), args, train_dataset=samples(20), eval_dataset=samples(4), **keywords or {})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    logs = {key: torch.tensor([row[key] for row in trainer.state.log_history if key in row]) for key in keys}
    return copy.deepcopy(logs | trainer.model.state_dict())


def trained(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return trainer


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=2e-6)


def callback(**events):
    import transformers

    return type("Callback", (transformers.TrainerCallback,), {k: staticmethod(v) for k, v in events.items()})()


def equals_stock(folder):
    stock, ours = start()
    reference = trained(stock, folder / "stock")
    assert isinstance(reference.model_wrapped, torch.nn.parallel.DistributedDataParallel) == dist.is_initialized()
    expected = outcome(reference)
    assert len(expected["loss"]) >= 6 and expected["grad_norm"].max() > 0.5

    seen = []
    watch = callback(on_step_end=lambda *_, optimizer, **__: seen.append(optimizer.last_step.grad_norm))
    trainer = trained(ours, folder / "ours", keywords={"callbacks": [watch]})
    assert_same(outcome(trainer), expected)
    assert_same(torch.tensor(seen), expected["grad_norm"])
    for source in ("ours", "stock"):
        assert_same(outcome(trained(ours, folder / "resumed", resume=folder / source / "checkpoint-2")), expected)

    reference.train()
    trainer.train()
    assert_same(outcome(trainer), outcome(reference))


@pytest.mark.parametrize("world", [0, 2])
def test_fp32_equals_the_stock_trainer_also_resumed_and_trained_twice(ranks, tmp_path, world):
    ranks.run(world, equals_stock, tmp_path, timeout=240)


def forgets_the_line(folder):
    stock, ours = start()
    short = dict(max_steps=3, eval_strategy="no")
    with mock.patch("logging.Logger.handle") as handle:
        trained(ours, folder, keywords={"halfstep_options": {"zero_stage": 2}}, **short)
    (line,) = [call.args[0].getMessage() for call in handle.call_args_list if call.args[0].name == "halfstep"]
    assert line.startswith("halfstep is on: fp32") and "zero_stage 2" in line
    with says("halfstep wrote this checkpoint", "Put back the line"):
        trained(stock, folder, resume=folder / "checkpoint-2", **short)

    (folder / "checkpoint-2" / "optimizer.pt").unlink()  # as earlier releases wrote it
    assert trained(ours, folder, resume=folder / "checkpoint-2", **short).lr_scheduler.last_epoch == 3

    expected = outcome(trained(stock, folder, learning_rate=0.1, **short))  # which overwrites all but our folder
    with says("two runs", "Delete the older one"):
        trained(ours, folder, resume=folder / "checkpoint-2", **short)
    shutil.rmtree(folder / "checkpoint-2" / "halfstep")
    assert_same(outcome(trained(ours, folder, resume=folder / "checkpoint-2", learning_rate=0.1, **short)), expected)


def test_the_trainer_says_that_it_is_on_and_the_stock_one_refuses_its_checkpoint(ranks, tmp_path):
    ranks.run(0, forgets_the_line, tmp_path, timeout=240)


def saves_16_bits(folder):
    def make():
        (model := llama()).model.layers[0].mlp.requires_grad_(False)
        model._keep_in_fp32_modules_strict = {"input_layernorm"}
        return model

    _, ours = start()
    options = {"save_dtype": "bf16", "zero_stage": 3, "keep_fp32": ["model.norm"]}
    settings = dict(keywords={"halfstep_options": options}, max_steps=3, eval_strategy="no")
    trainer = trained(ours, folder, make(), **settings)
    trainer.save_model(str(folder / "end"))
    dist.barrier()
    masters = trainer.model.state_dict()
    assert all(has_low_bits(value) for value in masters.values())
    wide = ("model.norm.weight", "model.layers.0.input_layernorm.weight")
    expected = {key: value if key in wide else value.bfloat16() for key, value in masters.items()}
    del expected["lm_head.weight"]  # it is tied
    for name in ("end", "checkpoint-3"):
        torch.testing.assert_close(load_file(folder / name / "model.safetensors"), expected, rtol=0, atol=0)
        assert type(trainer.model).from_pretrained(folder / name).lm_head.weight.dtype == torch.bfloat16
    resumed = trained(ours, folder / "on", make(), resume=folder / "checkpoint-2", **settings)
    torch.testing.assert_close(outcome(resumed), outcome(trainer), rtol=0, atol=0)

    (huge := llama()).lm_head.weight.data[0, 0] = 1e5
    trainer = build(ours, folder, huge, {"halfstep_options": {"save_dtype": torch.float16}})
    if dist.get_rank() == 0:
        with says("too large", "bf16"):
            trainer.save_model(str(folder / "huge"))


def test_save_dtype_narrows_the_files_and_a_resume_stays_exact(ranks, tmp_path):
    ranks.run(2, saves_16_bits, tmp_path, timeout=240)


def with_muon(folder):
    """The reference is the stock trainer under DDP, with the two optimizers unwrapped."""
    stock, ours = start()
    muon, adamw = halfstep.muon_with_adamw(model := llama(), 1e-2, weight_decay=0.2, momentum=0.8)
    for group in adamw.param_groups:
        group.update(betas=(0.7, 0.9), eps=1e-4)

    def step_both(scheduled, *_):
        for optimizer in (muon, adamw):
            for group in optimizer.param_groups:
                group["lr"] = scheduled.param_groups[0]["lr"]
            optimizer.step()
        model.zero_grad()  # which leaves nothing for SGD

    (both := torch.optim.SGD(model.parameters(), 1e-2)).register_step_pre_hook(step_both)
    settings = dict(max_steps=4, eval_strategy="no", weight_decay=0.2, adam_beta1=0.7, adam_beta2=0.9)
    expected = outcome(trained(stock, folder / "stock", model, {"optimizers": (both, None)}, **settings))

    def run(name, stage, **more):
        options = {"muon": {"momentum": 0.8}, "zero_stage": stage}
        return trained(ours, folder / name, keywords={"halfstep_options": options}, **settings | more)

    got = outcome(trainer := run("ours", 3))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        outcome(run("on", 1, resume=folder / "ours" / "checkpoint-2")), got, rtol=1e-4, atol=1e-5
    )
    assert {len(state) for state in trainer.optimizer.state.values()} == {1, 3}  # Muon's and AdamW's

    with says("muon", "adamw_torch"):
        run("other", 1, optim="sgd")
    with says("muon", "Keep one"):
        trained(ours, folder, model, {"optimizers": (both, None), "halfstep_options": {"muon": True}})
    with says("muon must be", "ns_steps"):
        build(ours, folder, keywords={"halfstep_options": {"muon": {"lr": 1}}})


def test_one_option_trains_with_muon_at_stage_3_and_resumes_at_another(ranks, tmp_path):
    ranks.run(2, with_muon, tmp_path, timeout=240)


def other_arguments(folder):
    stock, ours = start()
    settings = dict(
        optim="rmsprop",
        max_grad_norm=0,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        gradient_checkpointing=True,
        label_smoothing_factor=0.1,
        load_best_model_at_end=True,
        greater_is_better=True,
        save_total_limit=1,
    )
    options = {"halfstep_options": {"zero_stage": 2, "overlap_gather": True}}
    expected = outcome(trained(stock, folder / "stock", **settings))
    torch.testing.assert_close(outcome(trained(ours, folder / "ours", keywords=options, **settings)), expected)
    assert os.listdir(folder / "ours") == os.listdir(folder / "stock") == ["checkpoint-2"]


def test_other_optimizer_recomputation_and_the_best_model(ranks, tmp_path):
    ranks.run(2, other_arguments, tmp_path, timeout=240)


def at_stage_3(folder):
    import peft

    def adapted():
        """With an adapted embedding, PEFT saves the frozen one too."""
        targets = ["q_proj", "v_proj", "embed_tokens"]
        return peft.get_peft_model(llama(), peft.LoraConfig(r=3, task_type="CAUSAL_LM", target_modules=targets))

    def partly_frozen():
        (model := llama()).model.norm.requires_grad_(False)
        return model

    stock, ours = start()
    sharded, short = set(), dict(num_train_epochs=1)
    watch = callback(on_step_end=lambda *_, model, **__: sharded.update(type(p).__name__ for p in model.parameters()))
    settings = dict(keywords={"halfstep_options": {"zero_stage": 3}, "callbacks": [watch]}, **short)
    for make, file in ((adapted, "adapter_model.safetensors"), (partly_frozen, "model.safetensors")):
        expected = outcome(trained(stock, folder / "stock", make(), **short))
        assert_same(outcome(trained(ours, folder / "ours", make(), **settings)), expected)
        assert_same(*(load_file(folder / name / "checkpoint-2" / file) for name in ("ours", "stock")))
        dist.barrier()
    assert sharded == {"DTensor"}

    with mock.patch("halfstep.integrations._wrapping._free_bytes", return_value=0), pytest.warns(match="stays sharded"):
        trainer = trained(ours, folder / "on", make(), resume=folder / "ours" / "checkpoint-2", **settings)
    trainer.save_model(str(folder / "end"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(float(expected["eval_loss"][-1]), rel=1e-5)
    assert_same(*(load_file(folder / name / file) for name in ("end", "stock/checkpoint-3")))

    start_from = llama().state_dict()
    with torch.device("meta"):
        model = make()
    options = {"zero_stage": 3, "init_weights": lambda model: model.load_state_dict(start_from)}
    assert_same(outcome(trained(ours, folder / "on", model, keywords={"halfstep_options": options}, **short)), expected)


def test_stage_3_equals_the_stock_trainer_and_saves_whole_weights(ranks, tmp_path):
    ranks.run(2, at_stage_3, tmp_path, timeout=240)


def tracks_in_bf16(folder):
    stock, ours = start()
    expected, dtypes = outcome(trained(stock, folder / "stock", bf16=True)), set()
    watch = callback(on_step_end=lambda *_, model, **__: dtypes.add(model.dtype))
    narrow = {"halfstep_options": NARROW}
    trainer = trained(ours, folder / "ours", bf16=True, keywords=narrow | {"callbacks": [watch]})
    got = outcome(trainer)
    assert dtypes == {torch.bfloat16} and trainer.model.dtype == torch.float32
    for key, tolerance in (("loss", 0.005), ("eval_loss", 0.005), ("grad_norm", 0.05), ("learning_rate", 0)):
        torch.testing.assert_close(got[key], expected[key], rtol=tolerance, atol=0)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(float(got["eval_loss"][-1]), rel=1e-3)

    resumed = trained(ours, folder / "resumed", bf16=True, keywords=narrow, resume=folder / "ours" / "checkpoint-4")
    torch.testing.assert_close(outcome(resumed), got, rtol=0, atol=0)

    if dist.get_rank() == 0:
        trainer.save_model(str(folder / "alone"))
        weight = trainer.model.lm_head.weight
        assert not torch.equal(weight, weight.bfloat16().float())
        for saved in (folder / "alone", folder / "ours" / "checkpoint-6"):
            loaded = type(trainer.model).from_pretrained(saved)
            torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_bf16_tracks_resumes_exactly_and_saves_the_masters(ranks, tmp_path):
    ranks.run(2, tracks_in_bf16, tmp_path, timeout=240)


def keeps_types(folder):
    _, ours = start()
    seen = []

    def note(*_, model, optimizer, **__):
        seen.append((model.dtype, optimizer.full_param(model.lm_head.weight)))

    keywords = {"callbacks": [callback(on_step_begin=note, on_step_end=note)]}
    for dtype in (torch.float32, torch.bfloat16):
        seen.clear()
        settings = dict(bf16=True, max_steps=1, warmup_steps=0, save_strategy="no")
        trained(ours, folder, llama().to(dtype), keywords, **settings).train()
        dtypes, (_, ended, began, _) = zip(*seen)
        assert set(dtypes) == {dtype} and has_low_bits(ended) and began.equal(ended)


def test_a_model_keeps_its_type_and_masters_also_when_it_is_trained_again(ranks, tmp_path):
    ranks.run(0, keeps_types, tmp_path, timeout=240)


def buffers(folder):
    _, ours = start()

    def mark(*_, model, **__):
        model.mark.fill_(dist.get_rank())

    for asked in (None, True, False):
        (model := llama()).register_buffer("mark", torch.zeros(()))
        keywords = {"callbacks": [callback(on_step_begin=mark)]}
        trained(ours, folder, model, keywords, ddp_broadcast_buffers=asked, max_steps=1, save_strategy="no")
        assert model.mark == (dist.get_rank() if asked is False else 0)


def test_buffers_follow_the_first_rank_unless_ddp_broadcast_buffers_is_false(ranks, tmp_path):
    ranks.run(2, buffers, tmp_path, timeout=240)


def lean(folder):
    _, ours = start()
    options, masters = NARROW | {"moments": "packed", "grad_dtype": torch.bfloat16, "offload": True}, {}
    watch = callback(on_step_end=lambda *_, optimizer, **__: masters.update(optimizer.export()))
    settings = dict(bf16=True, keywords={"halfstep_options": options, "callbacks": [watch]})
    init = halfstep.Optimizer.__init__
    with mock.patch.object(halfstep.Optimizer, "__init__", autospec=True, side_effect=init) as spy:
        trainer = trained(ours, folder / "ours", **settings)
    assert options.items() <= spy.call_args.kwargs.items()

    weight = trainer.model.lm_head.weight
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())
    if dist.get_rank() == 0:
        torch.testing.assert_close(trainer.model.state_dict(), masters, rtol=0, atol=0)
    got = outcome(trainer)
    assert got["eval_loss"][-1] < got["eval_loss"][0]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(float(got["eval_loss"][-1]), rel=1e-3)

    resumed = trained(ours, folder / "resumed", resume=folder / "ours" / "checkpoint-4", **settings)
    torch.testing.assert_close(outcome(resumed), got, rtol=0, atol=0)


def test_the_memory_options_are_passed_on_resume_exactly_and_leave_the_masters(ranks, tmp_path):
    ranks.run(2, lean, tmp_path, timeout=240)


def lora(folder):
    import peft

    stock, ours = start()

    def run(kind, name, **kwargs):
        model = peft.get_peft_model(llama().bfloat16(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        return outcome(trained(kind, folder / name, model, bf16=True, gradient_checkpointing=True, **kwargs))

    expected, got = run(stock, "stock"), run(ours, "ours")
    torch.testing.assert_close(got["loss"], expected["loss"], rtol=0.002, atol=0)
    frozen = [key for key in expected if key.endswith("weight") and "lora" not in key]
    assert_same({key: got[key] for key in frozen}, {key: expected[key] for key in frozen})
    assert all(value.abs().max() > 0 for key, value in got.items() if "lora_B" in key)
    torch.testing.assert_close(run(ours, "resumed", resume=folder / "ours" / "checkpoint-2"), got, rtol=0, atol=0)


def test_lora_tracks_resumes_and_leaves_its_base_alone(ranks, tmp_path):
    ranks.run(2, lora, tmp_path, timeout=240)


def sharded_optimizers(folder):
    stock, ours = start()
    for optim, rate in (("adafactor", 1e-2), ("schedule_free_adamw", 1e-3)):
        settings = dict(optim=optim, learning_rate=rate, max_steps=3)
        expected = outcome(trained(stock, folder / "stock", **settings))
        # An optimizer of unknown scope is refused at this stage.
        settings["keywords"] = {"halfstep_options": {"zero_stage": 2}}
        assert_same(outcome(trained(ours, folder / optim, **settings)), expected)
        assert_same(outcome(trained(ours, folder, resume=folder / optim / "checkpoint-2", **settings)), expected)

    # What optim="adamw_8bit" builds, by name.
    eight_bits = type("AdamW", (torch.optim.AdamW,), {"__module__": "bitsandbytes.optim.adamw"})
    sizes = []
    watch = callback(on_step_end=lambda *_, optimizer, **__: sizes.append(own_state(optimizer)))
    keywords = {"optimizer_cls_and_kwargs": (eight_bits, {}), "callbacks": [watch]}
    trainer = trained(ours, folder, keywords=keywords, max_steps=1, save_strategy="no")
    whole = {name: p.numel() for name, p in trainer.model.named_parameters()}
    assert 0 < len(sizes[0]) < len(whole) and sizes[0].items() <= whole.items()


def own_state(optimizer):
    states = optimizer.state_dict()["state"]
    return {name: state["rest"][1]["exp_avg"].numel() for name, state in states.items()}


def test_the_trainers_own_optimizers_are_sharded(ranks, tmp_path):
    ranks.run(2, sharded_optimizers, tmp_path, timeout=240)


def saves_in_its_own_way(folder):
    _, ours = start()

    class Own(ours):
        def save_model(self, output_dir=None, _internal_call=False):
            self.model.save_pretrained(output_dir)
            self.accelerator.free_memory()

    trainer = build(Own, folder, bf16=True, max_steps=2, eval_strategy="no")
    trainer.ref_model = trainer.model
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    loaded = type(trainer.model).from_pretrained(folder / "checkpoint-2")
    assert not torch.equal(loaded.lm_head.weight, loaded.lm_head.weight.bfloat16().float())
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert isinstance(trainer.accelerator, importlib.import_module("halfstep.integrations.accelerate").Accelerator)


def test_a_subclass_that_saves_in_its_own_way_writes_the_masters(ranks, tmp_path):
    ranks.run(2, saves_in_its_own_way, tmp_path, timeout=240)


def unfreezes(folder, kind, name, resume=None, **settings):
    def unfreeze(args, state, control, model, optimizer, lr_scheduler, **_):
        if block := {1: model.model.layers[0].mlp, 3: model.model.layers[0].self_attn}.get(state.global_step):
            optimizer.add_param_group({"params": block.requires_grad_().parameters(), "lr": 1e-3, "weight_decay": 0.0})
            lr_scheduler.base_lrs.append(1e-3)
            lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])

    kind, model = start()[kind == "ours"], llama()
    model.model.layers.requires_grad_(False)
    settings |= {"keywords": {"callbacks": [callback(on_step_end=unfreeze)]}, "max_steps": 5, "num_train_epochs": 1}
    got = outcome(trained(kind, folder / name, model, resume=resume and folder / resume, **settings))
    assert not torch.equal(got[key := "model.layers.0.self_attn.v_proj.weight"], llama().state_dict()[key])
    return got


def resumes_unfrozen(folder):
    """The second resume starts from the first one's checkpoint, which must remember the earlier group too."""
    got = unfreezes(folder, "ours", "ours")
    for name, source in (("on", "ours/checkpoint-2"), ("further", "on/checkpoint-4")):
        torch.testing.assert_close(unfreezes(folder, "ours", name, source), got, rtol=0, atol=0)
    return got


def test_a_callback_unfreezes_a_block_at_a_time_as_in_one_process_and_the_run_resumes(ranks, tmp_path):
    (expected,) = ranks.run(0, unfreezes, tmp_path, "stock", "stock", per_device_train_batch_size=4, timeout=240)
    for got in ranks.run(2, resumes_unfrozen, tmp_path, timeout=240):
        assert_same(got, expected)


def overflows(folder):
    _, ours = start()
    skipped = []
    keywords = {
        "callbacks": [callback(on_step_end=lambda *_, optimizer, **__: skipped.append(optimizer.last_step.skipped))],
        "halfstep_options": {"loss_scale": halfstep.LossScale(2**24, backoff_factor=2**-9)},
    }
    trainer = trained(ours, folder, fp16=True, keywords=keywords, save_strategy="no")
    assert skipped[0] and not skipped[-1]
    assert trainer.lr_scheduler.last_epoch == skipped.count(False)


def test_a_skipped_step_holds_the_scheduler_back(ranks, tmp_path):
    ranks.run(2, overflows, tmp_path, timeout=240)


def stops(folder):
    _, ours = start()

    def cut_short(args, state, control, **_):
        control.should_training_stop = state.global_step == 1
        control.should_save = control.should_training_stop and dist.get_rank() == 1

    trained(ours, folder / "cut", keywords={"callbacks": [callback(on_substep_end=cut_short)]})
    assert os.listdir(folder / "cut") == ["checkpoint-1"]

    expected = trained(ours, folder / "roomy", bf16=True, max_steps=2)
    room = mock.patch("halfstep.integrations._wrapping._free_bytes", return_value=dist.get_rank() * 1e9)
    with room:
        cramped = trained(ours, folder / "cramped", bf16=True, max_steps=2)
    with pytest.raises(RuntimeError, match="in shards"):
        cramped.optimizer.state_dict()
    torch.testing.assert_close(outcome(cramped), outcome(expected), rtol=0, atol=0)
    _, stock = halfstep.Optimizer(cramped.model, cramped.optimizer, precision="bf16").unwrap()
    torch.testing.assert_close(stock.state_dict()["state"], expected.optimizer.state_dict()["state"], rtol=0, atol=0)

    def save_alone(*_, **__):
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="save_model was not called on every rank"):
                trainer.save_model()
        dist.barrier()
        raise InterruptedError

    keywords = {"callbacks": [callback(on_step_end=save_alone)], "halfstep_options": NARROW}
    trainer = build(ours, folder / "alone", bf16=True, keywords=keywords)
    with (
        mock.patch("halfstep.integrations._wrapping._PATIENCE", timedelta(seconds=0.2)),
        pytest.raises(InterruptedError),
    ):
        trainer.train()


def test_a_cut_window_a_full_device_and_a_lone_save_hang_nothing(ranks, tmp_path):
    ranks.run(2, stops, tmp_path, timeout=240)


@pytest.mark.parametrize("extra", ["transformers", "accelerate", "lightning"])
def test_a_missing_package_names_the_extra(extra):
    importlib.import_module("halfstep.integrations._handle")  # patch.dict would forget what it imports
    with mock.patch.dict(sys.modules, {extra: None, f"{extra}.pytorch": None, "accelerate": None}):
        sys.modules.pop(f"halfstep.integrations.{extra}", None)
        with pytest.raises(ModuleNotFoundError, match=rf"clone.*\.\[{extra}\]"):
            importlib.import_module(f"halfstep.integrations.{extra}")


def test_the_trainers_use_only_the_public_api():
    own = {path.stem for path in Path(halfstep.__file__).with_name("integrations").glob("*.py")}
    private = {name for name in (*vars(halfstep.Optimizer), "_live") if name[0] == "_" and name[1] != "_"}
    for name in own:
        source = Path(halfstep.__file__).with_name("integrations") / f"{name}.py"
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level == 1 and node.module in own
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("halfstep"):
                assert node.module == "halfstep" and {alias.name for alias in node.names} <= set(halfstep.__all__)
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("halfstep") for alias in node.names)
            elif isinstance(node, ast.Attribute):
                assert node.attr not in private
