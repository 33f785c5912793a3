"""A whole step in one CUDA graph, by hand: for the floor and for the peer that can be captured."""

from collections.abc import Callable

import torch

from benchmarks.gpu.cases import Batches

EAGER_CALLS = 3  # these make the optimizer's state, compile, and let cuDNN choose


class Captured:
    """Each call is one call of `step`, so losses compare with an eager contender's. On a CPU it only calls `step`."""

    def __init__(self, step: Callable[[Batches], torch.Tensor]) -> None:
        self.step, self.calls = step, 0

    def __call__(self, batches: Batches) -> torch.Tensor:
        if not batches[0][0].is_cuda:
            return self.step(batches)
        self.calls += 1
        if self.calls == 1:
            # The default stream cannot be captured. cuBLAS keeps a workspace for each stream, so warm up on this one.
            self.stream = torch.cuda.Stream()
        if self.calls <= EAGER_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                loss = self.step(batches)
            torch.cuda.current_stream().wait_stream(self.stream)
            return loss
        if self.calls == EAGER_CALLS + 1:
            self.inputs = [[tensor.clone() for tensor in batch] for batch in batches]
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):  # records, and computes nothing
                self.loss = self.step(self.inputs)
        for kept, batch in zip(self.inputs, batches, strict=True):
            for target, tensor in zip(kept, batch, strict=True):
                target.copy_(tensor)
        self.graph.replay()
        return self.loss
