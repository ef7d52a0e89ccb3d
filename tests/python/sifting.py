"""The sparse manager as docs/sparse.md describes it, in plain torch."""

import itertools

import torch

HEADER = 24


def noise(shape, seed, scale=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale


def block_mask(x, size, threshold):
    steps = [range(0, length, size) for length in (x.shape if x.dim() == 2 else [x.numel()])]
    values = x if x.dim() == 2 else x.reshape(-1)
    mask = torch.zeros(values.shape, dtype=torch.bool)
    for corner in itertools.product(*steps):
        block = tuple(slice(start, start + size) for start in corner)
        mask[block] = values[block].double().norm() > threshold
    return mask.view(x.shape)


class Reference:
    """Of one parameter. It leaves out that a sparse payload may not be the smaller one."""

    def __init__(self, sparsity_threshold=1e-8, min_sparsity_ratio=0.1, **settings):
        self.threshold, self.least = sparsity_threshold, min_sparsity_ratio
        self.adaptive = settings.get("adaptive_threshold", False)
        self.residual, self.patterns, self.own = 0, [], None

    def threshold_for(self, x):
        if self.own is not None or not self.adaptive:
            return self.threshold if self.own is None else self.own
        spread, norm = x.double().std(correction=0).item(), x.double().norm().item()
        return min(max(0.1 * spread, self.threshold), 0.01 * norm)

    def send(self, gradient, block_size=None):
        x = gradient.float() + self.residual
        self.used = self.threshold_for(x) if x.numel() else 0
        mask = block_mask(x, block_size, self.used) if block_size else x.abs() > self.used
        self.patterns.append(mask.flatten())
        self.dense = not x.numel() or (~mask).sum().item() / x.numel() < self.least
        sent = x if self.dense else torch.where(mask, x, 0)
        self.residual = x - sent
        return sent

    def statistics(self):
        last = torch.stack(self.patterns[-100:])
        both, either = (last[1:] & last[:-1]).sum(1), (last[1:] | last[:-1]).sum(1)
        overlaps = torch.where(either > 0, both.double() / either, 1)
        kept = last.sum(0)
        return {
            "total_patterns": len(last),
            "average_sparsity": 1 - last.double().mean().item(),
            "pattern_stability": overlaps.mean().item() if len(overlaps) else 1,
            "stable_dense_count": (5 * kept >= 4 * len(last)).sum().item(),
            "stable_sparse_count": (5 * (len(last) - kept) >= 4 * len(last)).sum().item(),
        }
