"""How fast the kernels are: against torch's own step, and against the device's copy bandwidth.

python -m benchmarks.kernels [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from halfstep import _kernels
from halfstep._kernels.interface import Action, Adam, Numbering, Operand, Segment, Segments, Sgd, State, Weights
from halfstep._kernels.packed import pack_moments

TENSORS, TENSOR_SIZE = 32, 1 << 20
ELEMENTS = TENSORS * TENSOR_SIZE
ROUNDS = 15
LR, BETA1, BETA2, EPS, WEIGHT_DECAY, MAX_NORM = 1e-3, 0.9, 0.999, 1e-8, 0.01, 1.0
UNPACKED, PACKED = "adam, bf16 gradient", "adam, packed"  # both with bf16 weights, masters and gradients

Work = Callable[[], object]


def seconds(work: Work, device: torch.device) -> float:
    """On a GPU, the mean of several queued calls, since one is as short as a synchronisation."""
    calls = 1 if device.type == "cpu" else 20
    wait = torch.get_device_module(device).synchronize
    wait(device)
    begin = time.perf_counter()
    for _ in range(calls):
        work()
    wait(device)
    return (time.perf_counter() - begin) / calls


def race(ours: Work, other: Work, device: torch.device) -> tuple[float, float, list[float]]:
    """Median seconds of each, and the quartiles of other / ours. They take turns, so noise hits both."""
    ours(), other()
    pairs = [(seconds(ours, device), seconds(other, device)) for _ in range(ROUNDS)]
    mine, theirs = (statistics.median(times) for times in zip(*pairs))
    return mine, theirs, statistics.quantiles([b / a for a, b in pairs])


def make_segments() -> Segments:
    return Segments([Segment(i, 0, 0, TENSOR_SIZE, i * TENSOR_SIZE, Numbering(key=i)) for i in range(TENSORS)])


def operand(flat: torch.Tensor) -> Operand:
    return Operand(flat.dtype, flat.split(TENSOR_SIZE))


def coefficients(columns: type[Adam] | type[Sgd], device: torch.device, **values: float) -> torch.Tensor:
    row = [({"ACTIVE": 1.0, "FACTOR": 1.0} | values).get(column.name, 0.0) for column in columns]
    return torch.tensor([row] * TENSORS, device=device)


def adamw_coefficients(device: torch.device) -> torch.Tensor:
    """Those of a late step, when the bias corrections have reached 1."""
    betas = {"REST1": 1 - BETA1, "BETA2": BETA2, "REST2": 1 - BETA2}
    return coefficients(Adam, device, DECAY=1 - LR * WEIGHT_DECAY, STEP_SIZE=LR, ROOT_BIAS2=1, EPS=EPS, **betas)


def against_torch(device: torch.device) -> None:
    """Both clip an fp32 gradient, update fp32 masters with AdamW, and leave new bf16 weights."""
    masters = [torch.randn(TENSOR_SIZE, device=device, requires_grad=True) for _ in range(TENSORS)]
    grads = [torch.randn_like(master) for master in masters]
    for master, values in zip(masters, grads):
        master.grad = values
    halves = [master.detach().bfloat16() for master in masters]
    stock = torch.optim.AdamW(masters, LR, (BETA1, BETA2), EPS, WEIGHT_DECAY, fused=True)

    @torch.no_grad()
    def torch_step() -> None:
        torch.nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        stock.step()
        torch._foreach_copy_(halves, masters)

    kernels, segments, table = _kernels.select(device), make_segments(), adamw_coefficients(device)
    flat = torch.cat(grads)
    weights = Weights(operand(torch.cat(halves)), operand(torch.zeros_like(flat, dtype=torch.int16)))
    grad, state = operand(flat), [operand(torch.zeros_like(flat)) for _ in range(2)]
    squares = torch.zeros(TENSORS, dtype=torch.float64, device=device)

    def our_step() -> None:
        kernels.measure(segments, grad, squares.zero_())
        table[:, Adam.FACTOR] = (MAX_NORM / (squares.sum().sqrt() + 1e-6)).clamp(max=1)
        kernels.update(Action.ADAM, segments, weights, grad, table, state)

    ours, theirs, (low, middle, high) = race(our_step, torch_step, device)
    print(f"torch's clip, fused AdamW and cast {theirs * 1e3:8.2f} ms")
    print(f"halfstep's norm and update         {ours * 1e3:8.2f} ms")
    print(f"{middle:.2f} times as fast (quartiles {low:.2f} to {high:.2f})\n")


def cases(device: torch.device) -> dict[str, tuple[int, Work]]:
    """Each kernel, with the bytes that it reads and writes for one element."""
    k, rows = _kernels.select(device), make_segments()
    grad, total, mean, square = (torch.rand(ELEMENTS, device=device) + 0.5 for _ in range(4))
    parts = torch.randn(2, ELEMENTS, device=device).bfloat16()
    bf16, fp16 = grad.bfloat16(), grad.half()
    squares = torch.zeros(TENSORS, dtype=torch.float64, device=device)
    adam = adamw_coefficients(device)
    sgd = coefficients(Sgd, device, LR=LR, MOMENTUM=0.9, UNDAMPED=1)
    grads, totals, state = operand(grad), operand(total), [operand(mean), operand(square)]
    split = Weights(operand(bf16), operand(torch.zeros_like(grad, dtype=torch.int16)))
    plain, backed = Weights(operand(grad.clone())), Weights(operand(fp16), operand(grad.clone()))
    halves, sums, momentum = operand(parts[1]), operand(grad.bfloat16()), [operand(grad.bfloat16())]
    packed = [operand(pack_moments(mean, square))]

    def adam_on(weights: Weights, lead: Operand = grads, moments: State = state) -> Work:
        return lambda: k.update(Action.ADAM, rows, weights, lead, adam, moments, draw=1)

    return {
        "combine, fp32 = bf16": (6, lambda: k.combine(total, parts[0])),
        "combine, fp32 += bf16": (10, lambda: k.combine(total, total, parts[0])),
        "combine, bf16 = fp32 + bf16": (8, lambda: k.combine(bf16, grad, parts[0])),
        "combine, fp16 = fp32 + bf16": (8, lambda: k.combine(fp16, grad, parts[0])),
        "reduce, 2 bf16 rows": (8, lambda: k.reduce(rows, totals, parts, squares, False)),
        "reduce, 2 bf16 rows, adding": (12, lambda: k.reduce(rows, totals, parts, squares, True)),
        "reduce, 2 bf16 rows, onto bf16": (8, lambda: k.reduce(rows, sums, parts, squares, True, draw=1)),
        "measure": (4, lambda: k.measure(rows, grads, squares)),
        "measure, bf16": (2, lambda: k.measure(rows, halves, squares)),
        "adam, fp32": (28, adam_on(plain)),
        "adam, bf16 with masters": (28, adam_on(split)),
        "adam, fp16 with masters": (30, adam_on(backed)),
        "adam, bf16 stochastic": (24, adam_on(Weights(operand(bf16), draw=1))),
        "adam, fp16 stochastic": (24, adam_on(Weights(operand(fp16), draw=1))),
        UNPACKED: (26, adam_on(split, halves)),
        PACKED: (14, adam_on(split, halves, packed)),
        "adam, packed, stochastic": (10, adam_on(Weights(operand(bf16), draw=1), halves, packed)),
        "sgd, bf16 momentum": (14, lambda: k.update(Action.SGD, rows, split, halves, sgd, momentum, draw=1)),
        "sgd, bf16 with masters": (20, lambda: k.update(Action.SGD, rows, split, grads, sgd, state[:1])),
        "read_masters, bf16": (8, lambda: k.update(Action.READ, rows, split, totals)),
        "write_masters, bf16": (8, lambda: k.update(Action.WRITE, rows, split, grads)),
    }


def against_copy(kernels: dict[str, tuple[int, Work]], device: torch.device) -> None:
    source = torch.randn(ELEMENTS, device=device)
    target = torch.empty_like(source)
    copy_bytes = 8  # read and written, for one element
    print(f"{'kernel':30}{'ms':>8}{'GB/s':>9}{'copy GB/s':>11}{'share':>8}")
    for name, (size, work) in kernels.items():
        ours, copy, (_, ratio, _) = race(work, lambda: target.copy_(source), device)
        rate, copy_rate = size * ELEMENTS / ours / 1e9, copy_bytes * ELEMENTS / copy / 1e9
        print(f"{name:30}{ours * 1e3:8.2f}{rate:9.1f}{copy_rate:11.1f}{ratio * size / copy_bytes:8.0%}")


def against_fp32_moments(kernels: dict[str, tuple[int, Work]], device: torch.device) -> None:
    _, _, (low, middle, high) = race(kernels[UNPACKED][1], kernels[PACKED][1], device)
    print(f"\npacked moments take {middle:.2f} of the time of fp32 ones (quartiles {low:.2f} to {high:.2f})")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = torch.device(parser.parse_args(argv).device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU: install a CUDA build of torch, or leave out --device")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "one CPU thread"
    print(f"{ELEMENTS:,} elements on {name}, torch {torch.__version__}\n")
    against_torch(device)
    kernels = cases(device)
    against_copy(kernels, device)
    against_fp32_moments(kernels, device)
    print(f"\nkernels: {_kernels.select(device).description}")  # last, since a launch may fall back


if __name__ == "__main__":
    main()
