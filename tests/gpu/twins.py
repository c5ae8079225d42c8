"""The same parameters twice: where Triton steps them, and on the CPU for a reference."""

import torch

from tests.closeness import assert_same_change


class Twins:
    def __init__(self, place, shapes=((3, 2), (5,)), dtype=torch.float32):
        self.random = torch.Generator().manual_seed(0)
        self.before = [self.normal(shape).to(dtype) for shape in shapes]
        self.theirs = [torch.nn.Parameter(each.clone()) for each in self.before]
        self.ours = [torch.nn.Parameter(each.to(place, copy=True)) for each in self.before]
        # Only CPU tensors need to be told to go through Triton.
        self.keywords = {"device": "triton"} if place.type == "cpu" else {}

    def normal(self, shape):
        return torch.randn(shape, generator=self.random)

    def new_gradients(self, rows=None, in_place=False):
        """With `rows`, sparse ones."""
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            if rows is None:
                grad = self.normal(theirs.shape).to(theirs.dtype)
            else:
                values = self.normal((len(rows), *theirs.shape[1:]))
                grad = torch.sparse_coo_tensor([rows], values, theirs.shape, check_invariants=False)
            theirs.grad = grad
            if in_place and rows is not None:
                ours.grad._indices().copy_(grad._indices())
                ours.grad._values().copy_(grad._values())
            elif in_place:
                ours.grad.copy_(grad)
            else:
                ours.grad = grad.to(ours.device, copy=True)

    def train(self, *optimizers, steps=2, rows=None):
        for _ in range(steps):
            self.new_gradients(rows)
            for optimizer in optimizers:
                optimizer.step()

    def assert_agree(self, steps=4, what=""):
        ours = [each.detach().cpu() for each in self.ours]
        assert_same_change(ours, self.theirs, self.before, what, steps=steps)
