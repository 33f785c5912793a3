"""One rank's part of `halfstep train`: the loop that a user of the library would write."""

import importlib.util
import math
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import torch

import halfstep
from halfstep._cli import checkpoints, parallel, record, text
from halfstep._cli.batches import CONTEXT, Batches
from halfstep._cli.errors import signal_status
from halfstep._cli.model import GPT, next_byte_loss, parameter_count
from halfstep._cli.ranks import Ranks
from halfstep._cli.train_flags import Settings
from halfstep._utils.tensors import has_instructions_for

_SAMPLE_BYTES = 320
_SAMPLE_TEMPERATURE = 0.7


def train(settings: Settings, corpus: Path, device: torch.device, ranks: Ranks, *, can_save: bool = True) -> int:
    """Train on the prepared text, and return the exit status."""
    out = Path(settings.out)
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(record.exclusive(out)))
        digest = ranks.on_first(lambda: text.digest(corpus))
        start = ranks.on_first(lambda: checkpoints.find_start(settings, digest))
        precision, reason = _choose_precision(settings, start, device, ranks)

        mesh = parallel.make_mesh(settings, device, ranks)
        torch.manual_seed(settings.seed)
        model = parallel.own_part(GPT(settings.layers, settings.width, CONTEXT), settings, mesh, device)
        optimizer = halfstep.Optimizer(
            model,
            _muon(model) if settings.optimizer == "muon" else _adamw(model),
            precision=precision,
            storage=settings.storage,
            moments=settings.moments,
            grad_dtype=torch.bfloat16 if settings.grad_dtype else None,
            offload=settings.offload,
            zero_stage=settings.zero_stage,
            max_grad_norm=1.0,
            mesh=mesh,
        )
        if start.path:
            checkpoints.load(optimizer, out, start.path.name)
        batches = Batches(stack.enter_context(corpus.open("rb")), device)
        take_step = parallel.make_step(settings, model, optimizer, batches, mesh, ranks)

        def save(step: int) -> None:
            if can_save:
                checkpoints.save(optimizer, out, step, checkpoints.describe_run(settings, precision, digest), ranks)

        stack.enter_context(ranks.deferred_signals())
        ranks.on_first(lambda: record.rewind(out, start.step))
        title = _title(settings, precision, device, ranks)
        if ranks.rank == 0:
            source = ", ".join(settings.texts) or "Python's language reference"
            print(f"text: {source} ({batches.size:,} bytes, the last tenth held out)")
            print(f"model: depth {settings.layers}, width {settings.width}, {title}")
            print(f"precision: {precision} ({reason})")
            if settings.resume:
                print(f"resuming from {start.path}" if start.path else f"no checkpoint under {out}: starting afresh")
            if start.steps not in (None, settings.steps):
                print(f"the run grows from {start.steps} steps to {settings.steps}, and its schedule with it")

        step, stop_signal = _run_steps(settings, start.step, take_step, optimizer, save, ranks)

        weights = {} if stop_signal else optimizer.export()  # No rank need hold the whole model until now.
        if ranks.rank == 0:
            if stop_signal:
                then = "--resume goes on from there" if can_save else "not saved, as the hosts do not share --out"
                print(f"stopped after step {step} of {settings.steps}; {then}")
            _plot(out, title, None if stop_signal else _evaluate(settings, weights, batches))
            if saved := checkpoints.finished(out):
                print(f"newest checkpoint: {saved[-1]}")
        ranks.wait_for_all()  # A launcher kills the rest as soon as one rank leaves with a signal's status.
    return signal_status(stop_signal) if stop_signal else 0


def _run_steps(
    settings: Settings,
    done: int,
    take_step: parallel.TakeStep,
    optimizer: halfstep.Optimizer,
    save: Callable[[int], None],
    ranks: Ranks,
) -> tuple[int, int]:
    """Return the last step taken, and the signal that stopped the run early or 0."""
    recording = closing(record.Recorder(Path(settings.out), settings.steps, done)) if ranks.rank == 0 else None
    with recording or nullcontext() as recorder:
        for step in range(done + 1, settings.steps + 1):
            rate = learning_rate(step, settings.steps, settings.width)
            for group in optimizer.param_groups:
                group["lr"] = rate

            take_step(step)

            if recorder:
                if step == done + 1:  # Some buffers exist only once a step has needed them.
                    recorder.say(f"\n{optimizer.summary()}\n")
                recorder.add(step, rate, optimizer.last_step)
            stop_signal = ranks.stop_signal()
            if stop_signal or _is_save_due(settings, step):
                ranks.on_first(recorder.sync if recorder else lambda: None)
                save(step)
            if stop_signal:
                return step, stop_signal
    return settings.steps, 0


def _plot(out: Path, title: str, held_out_loss: float | None) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print(f"wrote {out / record.METRICS}")
        print("no plot without matplotlib: to get one next time, run pip install '.[plot]' in your clone of halfstep")
    else:
        record.plot_loss(out, title, held_out_loss)
        print(f"wrote {out / record.METRICS} and {out / record.PLOT}")


def _is_save_due(settings: Settings, step: int) -> bool:
    if step == settings.steps:
        return bool(settings.save_every or settings.resume)
    return settings.save_every is not None and step % settings.save_every == 0


def _title(settings: Settings, precision: str, device: torch.device, ranks: Ranks) -> str:
    size = parameter_count(settings.layers, settings.width)
    title = f"{size:,} parameters in {precision}, {ranks.size} rank{'s' * (ranks.size > 1)} on {device.type}"
    if (split := settings.tp * settings.pp) > 1:
        title += f" (dp {ranks.size // split}, tp {settings.tp}, pp {settings.pp})"
    return title


def _evaluate(settings: Settings, weights: dict[str, torch.Tensor], batches: Batches) -> float:
    """Print the held-out loss and a sample of the whole model, and return that loss."""
    model = GPT(settings.layers, settings.width, CONTEXT)
    model.load_state_dict(weights, assign=True)
    loss = held_out_loss(model.to(batches.device), batches)
    print(f"\nheld-out loss: {loss:.4f} nats per byte")
    print(f"sample:\n{generate(model, batches.device, settings.seed)}\n")
    return loss


def _choose_precision(
    settings: Settings, start: checkpoints.Start, device: torch.device, ranks: Ranks
) -> tuple[str, str]:
    if settings.precision:
        return settings.precision, "set by --precision"
    if start.precision:
        return start.precision, "as in the checkpoint"
    choices = ranks.gather_objects(fastest_precision(device))
    # On unlike hardware, take what the least capable rank does well.
    precision, reason = min(choices, key=lambda choice: ("fp32", "fp16", "bf16").index(choice[0]))
    return precision, f"chosen because {reason}"


def fastest_precision(device: torch.device) -> tuple[str, str]:
    """A precision and the reason for it. Without instructions for it, 16-bit is slower than fp32."""
    if device.type == "cuda":
        card = torch.cuda.get_device_name(device)
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16", f"{card} has bf16 instructions"
        if torch.cuda.get_device_capability(device) >= (7, 0):
            return "fp16", f"{card} has tensor cores for fp16, but not for bf16"
        return "fp32", f"{card} has no tensor cores"
    if not hasattr(torch.cpu, "get_capabilities"):
        return "fp32", "this version of torch does not list the CPU's instructions"
    if has_instructions_for(torch.bfloat16):
        return "bf16", "this CPU has bf16 instructions"
    return "fp32", "this CPU has no bf16 instructions"


def _adamw(model: GPT) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def _muon(model: GPT) -> list[torch.optim.Optimizer]:
    muon, adamw = halfstep.muon_with_adamw(model, lr=0.0)  # The loop sets the rate.
    for group in adamw.param_groups:
        group["betas"] = (0.9, 0.95)
    return [muon, adamw]


def learning_rate(step: int, steps: int, width: int) -> float:
    """A linear warm-up, then a cosine down to a tenth. Wider models need a lower peak."""
    peak = min(0.01, 0.64 / width)
    warm_up = math.ceil(steps / 20)
    if step <= warm_up:
        return peak * step / warm_up
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (steps - warm_up)))


@torch.no_grad()
def held_out_loss(model: GPT, batches: Batches) -> float:
    held_out = batches.held_out()
    total = sum(next_byte_loss(model(batch.inputs), batch.targets) * batch.weight for batch in held_out)
    return float(total) / sum(batch.weight for batch in held_out)


@torch.no_grad()
def generate(model: GPT, device: torch.device, seed: int) -> str:
    generator = torch.Generator().manual_seed(seed)  # On the CPU, so that a seed draws alike on any device.
    tokens = torch.tensor([list(b"\n")])
    for _ in range(_SAMPLE_BYTES):
        logits = model(tokens[:, -CONTEXT:].to(device))[:, -1].cpu()
        probabilities = (logits / _SAMPLE_TEMPERATURE).softmax(-1)
        tokens = torch.cat((tokens, torch.multinomial(probabilities, 1, generator=generator)), dim=1)
    sample = bytes(tokens[0].tolist()).decode(errors="replace").strip("\n")
    # A barely trained model emits control codes, which a terminal would obey.
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in sample)
