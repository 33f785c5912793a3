"""Muon in fp64, through the singular value decomposition, and gradients with the spectra of real ones."""

import torch

CLASSIC = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalised(matrix, steps=CLASSIC):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-300)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def falling(rows, columns, decay, seed=0):
    """Its singular values fall as a power of their rank."""
    generator, rank = torch.Generator().manual_seed(seed), min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(n, rank, generator=generator).double()).Q for n in (rows, columns))
    return (left * torch.arange(1, rank + 1) ** -decay @ right.T).float()


def distance(got, want):
    return float((got.double().cpu() - want).norm() / want.norm())


class ExactMuon:
    """`cut(name, tensor)` gives views of the matrices that a parameter holds."""

    def __init__(self, weights, cut, lr, weight_decay=0.1, momentum=0.95, nesterov=True, steps=CLASSIC):
        self.weights = {name: weight.detach().double().cpu().clone() for name, weight in weights.items()}
        self.start = {name: weight.clone() for name, weight in self.weights.items()}
        self.momenta = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.cut, self.lr, self.decay, self.mu, self.nesterov, self.steps = (
            cut,
            lr,
            weight_decay,
            momentum,
            nesterov,
            steps,
        )

    def step(self, grads):
        for name, grad in grads.items():
            momentum = self.momenta[name].mul_(self.mu).add_(grad.double(), alpha=1 - self.mu)
            direction = (1 - self.mu) * grad.double() + self.mu * momentum if self.nesterov else momentum
            self.weights[name] *= 1 - self.lr * self.decay
            for weight, part in zip(self.cut(name, self.weights[name]), self.cut(name, direction)):
                weight -= self.lr * max(1, len(part) / len(part.T)) ** 0.5 * orthogonalised(part, self.steps)

    def error(self, name, got):
        """As a share of how far it has moved."""
        return distance(got.double().cpu() - self.start[name], self.weights[name] - self.start[name])
