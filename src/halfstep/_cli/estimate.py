"""`halfstep estimate`: which settings fit a Hugging Face model on a card, from its config alone."""

import argparse
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halfstep._cli.errors import UserError
from halfstep._fitting.budget import Budget, Need
from halfstep._plan.choices import spelled

GIB = 2**30
_ROUND = 128  # tokens


class Row(NamedTuple):
    plain: Need
    checkpointed: Need | None  # None: the model has no activation checkpointing


class Answer(NamedTuple):
    need: Need
    checkpointing: bool
    tokens: int
    keeps_outputs: bool = True


def add_flags(command: argparse.ArgumentParser) -> None:
    size, count = partial(_positive, float), partial(_positive, int)
    command.add_argument("model", metavar="MODEL", help="a Hugging Face folder, or a name on the hub")
    command.add_argument("--card", type=size, required=True, metavar="GIB", help="the memory of each GPU")
    command.add_argument("--host", type=size, metavar="GIB", help="the memory of each host (default: enough)")
    command.add_argument("--ranks", type=count, default=1, metavar="N", help="GPUs, up to 8 on a host (default: 1)")
    command.add_argument("--tokens", type=count, default=4096, metavar="N", help="in a micro-batch (default: 4096)")
    command.add_argument("--accumulating", action="store_true", help="a step has several micro-batches")
    command.add_argument("--json", action="store_true", dest="as_json", help="print JSON, with sizes in bytes")


def _positive(kind: type, text: str) -> float:
    try:
        if 0 < (number := kind(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a positive {'whole ' * (kind is int)}number without a unit, not {text!r}")


def estimate(
    model: str, card: float, host: float | None, ranks: int, tokens: int, accumulating: bool, as_json: bool
) -> int:
    built = _build(model)
    # The model computes its own loss, so nothing would read an fp32 copy of the logits.
    budget = Budget(built, card * GIB, host and host * GIB, ranks, None, accumulating, outputs=[{"output_dtype": None}])
    try:
        rows = _rows(budget, tokens)
        answers = _answers(budget, rows, tokens)
    except (RuntimeError, TypeError, ValueError) as error:  # the forward, too, meets the config's values
        raise UserError(f"cannot trace {model}: {error} (check its config.json)") from None
    print(
        json.dumps(_record(model, budget, tokens, rows, answers)) if as_json else _text(budget, tokens, rows, answers)
    )
    return 0


def _build(name: str) -> Any:
    try:
        import transformers as hf
    except ImportError:
        raise UserError("halfstep estimate needs Transformers: pip install transformers") from None
    if name.startswith(("/", ".")) and not Path(name).exists():  # no name on the hub starts so
        raise UserError(f"there is no such folder as {name}")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise UserError(f"{name} has no config.json: name the folder of a whole model, or of an adapter's base")
    try:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind: Any = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(config, dtype=torch.bfloat16, trust_remote_code=False).train()
    except Exception as error:  # a config's values reach the model's own code, which may raise anything
        reason = " ".join(str(error).split("Model type should be")[0].split())
        raise UserError(
            f"cannot build a language model from {name}: {reason} (for a model that needs your own code, call "
            "halfstep.choose)"
        ) from None


def _enabler(model: Any) -> str:
    return name if hasattr(model, name := "activation_checkpointing_enable") else "gradient_checkpointing_enable"


def _loss(tokens: int, checkpointing: bool, model: Any) -> torch.Tensor:
    """Of as many sequences as the model's longest makes of them. `model` is the trace's own copy."""
    if checkpointing:
        getattr(model, _enabler(model))()
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or tokens
    sequences = math.ceil(tokens / longest) if longest > 0 else 1
    ids = torch.zeros(sequences, math.ceil(tokens / sequences), dtype=torch.long)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def _at(budget: Budget, tokens: int, checkpointing: bool, keeps_outputs: bool = True) -> Budget:
    return replace(budget, step=partial(_loss, tokens, checkpointing), keeps_outputs=keeps_outputs)


def _rows(budget: Budget, tokens: int) -> list[Row]:
    """Those that need less of the card or of the host than each before, up to the first that fits as it is."""
    plain, checkpointed, rows = _at(budget, tokens, False), _at(budget, tokens, True), list[Row]()
    can_checkpoint = budget.model.supports_gradient_checkpointing
    for options in budget.choices():
        row = Row(plain.need(options), checkpointed.need(options) if can_checkpoint else None)
        if not any(all(map(_is_within, earlier, row)) for earlier in rows):
            rows.append(row)
        if budget.fits(row.plain):
            break
    return rows


def _is_within(one: Need | None, other: Need | None) -> bool:
    return not (one and other) or (one.card <= other.card and one.host <= other.host)


def _answers(budget: Budget, rows: list[Row], tokens: int) -> list[Answer]:
    """The first that fits or, if none does, the ways to make the nearest fit."""
    needs = [Answer(need, bool(column), tokens) for row in rows for column, need in enumerate(row) if need]
    if fitting := [answer for answer in needs if budget.fits(answer.need)]:
        return fitting[:1]
    nearest = min((one for one in needs if budget.fits_the_host(one.need.host)), key=lambda one: one.need.card)
    if nearest.need.peak.total - nearest.need.peak.on_device["activations"] > budget.memory:
        return []
    need = _at(budget, tokens, nearest.checkpointing, keeps_outputs=False).need(nearest.need.options)
    dropping = [nearest._replace(need=need, keeps_outputs=False)] * budget.fits(need)
    return dropping + _shortened(budget, nearest)


def _shortened(budget: Budget, long: Answer) -> list[Answer]:
    def at(tokens: int) -> Answer:
        return long._replace(need=_at(budget, tokens, long.checkpointing).need(long.need.options), tokens=tokens)

    short = long
    while not budget.fits(short.need):
        if short.tokens <= _ROUND:
            return []
        long, short = short, at(max(short.tokens // 2, _ROUND))
    share = (budget.memory - short.need.card) / (long.need.card - short.need.card)
    between = int(short.tokens + share * (long.tokens - short.tokens)) // _ROUND * _ROUND
    return [more if between > short.tokens and budget.fits((more := at(between)).need) else short]


def _line(need: Need) -> str:
    options = spelled({"precision": "bf16", "max_grad_norm": 1.0} | need.options).replace("'", '"')
    return f"opt = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), {options})"


def _text(budget: Budget, tokens: int, rows: list[Row], answers: list[Answer]) -> str:
    def cell(need: Need | None) -> str:
        return f"{need.card / GIB:,.1f} {'fits' if budget.fits(need) else '    '}" if need else "-     "

    def label(need: Need) -> str:
        return spelled({k: v for k, v in need.options.items() if k != "output_dtype"}).replace("'", '"') or "default"

    lines = [
        f"{type(budget.model).__name__}, {rows[0].plain.peak.trained:,} parameters in bf16, with AdamW, at {tokens:,} "
        f"unpadded tokens on each of {budget.ranks} rank(s).",
        "GiB at the peak of a traced step, with an allowance for CUDA. The most exact come first, then the fastest.",
        "",
        f"{'card     ':>13}{'checkpointed':>15}{'host':>9}  settings",
        *(f"{cell(a):>13}{cell(b):>15}{a.host / GIB:>9,.1f}  {label(a)}" for a, b in rows),
        "",
    ]
    if not answers or (answers[0].tokens, answers[0].keeps_outputs) != (tokens, True):
        lines.append(f"None of these fits in {budget.memory / GIB:g} GiB" + " and this host" * bool(budget.host_memory))
        lines[-1] += "." if answers else ". Take more ranks or host memory, or freeze weights, as LoRA does."
    for need, checkpointing, length, keeps_outputs in answers:
        drops = "" if keeps_outputs else ", if the logits are dropped before backward, as by loss = model(...).loss"
        lines.append(
            f"{length:,} tokens fit in {need.card / GIB:,.1f} GiB of the card and {need.host / GIB:,.1f} of the host, "
            f"{'with' if checkpointing else 'without'} activation checkpointing{drops}."
        )
    if answers:
        if not budget.fits_the_host(answers[0].need.host + (whole := 4 * answers[0].need.peak.trained)):
            lines.append(f"A trainer needs {whole / GIB:,.1f} GiB more of the host to save, and this one is too small.")
        # `from_pretrained` gives the type of the files, and a model in eval mode, which does not checkpoint.
        enable = f" and model.{_enabler(budget.model)}()" * answers[0].checkpointing
        lines += [f"Load the model with dtype=torch.bfloat16, and call model.train(){enable}.", ""]
        lines.append(_line(answers[0].need))
    return "\n".join(lines)


def _record(model: str, budget: Budget, tokens: int, rows: list[Row], answers: list[Answer]) -> dict[str, Any]:
    def described(need: Need, checkpointing: bool) -> dict[str, Any]:
        settings = {name: "bf16" if value is torch.bfloat16 else value for name, value in need.options.items()}
        sizes = {"card": need.card, "allowance": need.allowance, "host": need.host, "kinds": need.peak.on_device}
        return {"settings": settings, "checkpointing": checkpointing, "fits": budget.fits(need), **sizes}

    return {
        "model": model,
        "parameters": rows[0].plain.peak.trained,
        "tokens": tokens,
        "table": [described(need, bool(column)) for row in rows for column, need in enumerate(row) if need],
        "answers": [
            described(need, checkpointing) | {"tokens": length, "keeps_outputs": keeps, "line": _line(need)}
            for need, checkpointing, length, keeps in answers
        ],
    }
