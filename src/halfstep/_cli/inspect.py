"""`halfstep inspect`: what a checkpoint holds, with no model code."""

import reprlib

from halfstep._cli.opening import verified


def inspect(checkpoint: str) -> int:
    with verified(checkpoint) as opened:
        for key in opened.entries:  # A load would refuse a value that needs code to be run.
            opened.get(key)
        facts, specs, extra = opened.describe(), opened.weight_specs(), opened.get(("extra", 0))
        width = max(map(len, specs), default=0)
        lines = [
            f"{name:{width}}  {str(dtype).removeprefix('torch.'):8}  {list(shape)}  "
            + (f"tied to {opened.aliases[name]}" if name in opened.aliases else opened.kinds[name])
            for name, (dtype, shape) in specs.items()
        ]
    brief = reprlib.Repr()
    brief.maxdict, brief.maxlevel = 16, 2
    lines += [
        "",
        f"format: {facts['format']}, {facts['bytes']:,} bytes from {facts['ranks']} rank(s)",
        f"steps: {facts['steps']:,}",
        f"loss scale: {facts['loss_scale']}",
        f"optimizer: {', '.join(facts['optimizers'])}; state: {', '.join(facts['state']) or 'none'}",
        *(f"{kind}: {n:,} tensor(s), {facts['elements'][kind]:,} elements" for kind, n in facts["tensors"].items()),
        *["frozen weights: left out, by trainable_only"] * facts["trainable_only"],
        *["average of the weights: kept, for export --ema"] * opened.has_average,
        f"extra of rank 0: {brief.repr(extra)}",
        "verified: every file matches its checksum",
    ]
    for line in lines:  # A name may hold control codes, which a terminal would obey.
        print("".join(c if c.isprintable() else " " for c in line))
    return 0
