"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for real cards."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from kernel_cases import operand, random_decision, random_layout, random_weights, take_decision

from halfstep._kernels.interface import Action, Adam, Sgd, Weights

triton = pytest.importorskip("triton")


def test_the_interpreter_agrees_with_the_specification():
    names = ("test_kernels.py", "test_kernels_decision.py", "test_kernels_masters.py")
    tests = [Path(__file__).with_name(name) for name in names]
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", "-p", "no:cacheprovider", *map(str, tests)]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-4000:] + result.stderr[-2000:]


def call_everything(kernels, seed, lengths, ranks, draw, share):
    """A share of calls that cover every rule and format, though not each pair. Returns the number made."""
    segments, size = random_layout(seed, lengths)
    slots = len(lengths) + 2
    flat, squares = torch.zeros(size), torch.zeros(slots, dtype=torch.float64)
    adam, sgd = (torch.zeros(slots, len(columns)) for columns in (Adam, Sgd))
    x, split, odd = operand(flat, slots), random_weights("bf16-split", size, slots), flat[: lengths[0]]
    backed = random_weights("fp16-backed", size, slots)
    averaged = split._replace(average=x, rest=squares[0])
    half, words = operand(flat.bfloat16(), slots), [operand(flat.short(), slots)]
    calls = [
        (kernels.combine, odd.bfloat16(), odd, odd.half()),
        (kernels.combine, odd.half(), odd.bfloat16()),
        (kernels.reduce, segments, x, torch.zeros(ranks, size + seed).bfloat16(), squares, bool(seed)),
        (kernels.measure, segments, x, squares),
        (kernels.update, Action.ADAM, segments, split, x, adam, [x, x, x]),
        (kernels.update, Action.ADAM, segments, Weights(x), x, adam, [x, x]),
        (kernels.update, Action.SGD, segments, backed, x, sgd, [x]),
        (kernels.update, Action.SGD, segments, Weights(operand(flat.bfloat16(), slots), draw=draw), x, sgd, []),
        (kernels.update, Action.WRITE, segments, Weights(operand(flat.half(), slots), draw=draw), x),
        (kernels.update, Action.READ, segments, split, x),
        (kernels.update, Action.READ, segments, backed, backed.extra),
        (kernels.update, Action.ADAM, segments, split, half, adam, [x, x]),
        (kernels.update, Action.ADAM, segments, split, half, adam, words, draw),
        (kernels.update, Action.ADAM, segments, Weights(half, draw=draw), half, adam, words, draw),
        (kernels.update, Action.SGD, segments, split, operand(flat.half(), slots), sgd, [half], draw),
        (kernels.update, Action.ADAM, segments, averaged, half, adam, words, draw),
        (kernels.update, Action.EMA, segments, averaged, x),
        (kernels.reduce, segments, half, torch.zeros(ranks, size + seed).bfloat16(), squares, bool(seed), draw),
        (kernels.measure, segments, half, squares),
        (kernels.measure, segments, operand(flat.half(), slots), squares),
    ]
    for method, *args in calls[share]:
        method(*args)
    return len(calls[share])


def compile_for(capability, monkeypatch):
    """Kernels that compile their programs and launch nothing, and the list to which they add each."""
    from triton.backends.compiler import GPUTarget

    from halfstep._kernels.triton import decision, programs
    from halfstep._kernels.triton.kernels import TritonKernels

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # Triton keeps compiled programs by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled = []
    for program in (
        programs.combine,
        programs.sum_pieces,
        programs.update,
        *(decision.tally, decision.decide, decision.coefficients),
    ):

        def compile_only(*args, warmup, run=program.run, **options):
            compiled.append(run(*args, warmup=True, **options))

        monkeypatch.setattr(program, "run", compile_only)
    return TritonKernels(), compiled


def resources(program, tmp_path):
    """A thread's registers, and the bytes that it spills."""
    (tmp_path / "program.cubin").write_bytes(program.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "program.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")]


# For each card's share of the calls, what Triton 3.9 gives a thread, in the eights that a card allots.
REGISTERS = {80: [56, 80, 72, 64, 120, 32, 128, 128, 40, 40], 90: [40, 32, 64, 128, 32, 72, 144, 160, 232, 32]}


@pytest.mark.parametrize("capability", REGISTERS)
def test_each_call_is_one_program_that_compiles_once_and_moves_vectors(capability, monkeypatch, tmp_path):
    kernels, compiled = compile_for(capability, monkeypatch)
    share = slice(int(capability == 90), None, 2)
    calls = call_everything(kernels, 0, [64], ranks=2, draw=1, share=share)
    assert len(compiled) == calls
    for program, most in zip(compiled, REGISTERS[capability], strict=True):
        ptx = program.asm["ptx"]
        assert program.asm["cubin"] and f".target sm_{capability}" in ptx and "ld.global.v4" in ptx
        assert not re.search(r"(ld|st)\.global\.(v2\.\w32|v\d\.\w16)", ptx)  # vectors of under 16 bytes
        assert ".ftz" not in ptx and "fma." not in ptx  # either would round unlike the specification
        registers, spilled = resources(program, tmp_path)
        assert registers <= most and not spilled

    call_everything(kernels, 1, [1, 9001, *range(200)], ranks=1, draw=2**32 - 16, share=share)
    assert [id(program) for program in compiled[calls:]] == [id(program) for program in compiled[:calls]]


def test_hashes_may_wrap_under_tritons_debug_mode(monkeypatch):
    kernels, compiled = compile_for(90, monkeypatch)
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    segments, size = random_layout(0, [64])
    weights = Weights(operand(torch.zeros(size).bfloat16()), draw=1)
    kernels.update(Action.WRITE, segments, weights, operand(torch.zeros(size)))
    assert compiled[0].metadata.debug and "assertfail" not in compiled[0].asm["ptx"]


def test_the_decision_compiles_once_for_any_size_and_stays_in_fp64(monkeypatch):
    kernels, compiled = compile_for(90, monkeypatch)
    for seed in range(2):
        for options in (8, 6):
            take_decision(kernels, *random_decision(seed, options))
    assert len(compiled) == 12 and len(set(map(id, compiled))) == 4
    for program in compiled:
        assert program.asm["cubin"] and not re.search(r"(div|sqrt|ex2|lg2)\.[a-z.]*f32", program.asm["ptx"])


def test_every_type_is_measured_in_the_same_order(monkeypatch):
    """The interpreter cannot show this. On a card, a sum of over two terms follows how threads hold them."""
    kernels, compiled = compile_for(90, monkeypatch)
    segments, size = random_layout(0, [64])
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        kernels.measure(segments, operand(torch.zeros(size, dtype=dtype)), torch.zeros(3, dtype=torch.float64))

    assert len(compiled) == 3
    in_pairs = ["2x2048", *(f"{2**level}x2" for level in range(10, -1, -1)), "1"]
    for program in compiled:
        code = program.asm["ttgir"]
        summed = re.findall(r"}\) : \(tensor<([\dx]+)xf64", code)
        assert summed == [*in_pairs, *in_pairs, "1024"]  # the aligned copy, the plain one, and the pieces' sums
        assert set(re.findall(r"allow_reorder.* : tensor<([\dx]+)xf64", code)) <= {"1", "1024"}
