"""One way to drive every front end on the caller's NumPy arrays."""

import numpy as np
import torch

import symopt as so
import symopt.torch
from symopt.torch.tensors import as_array, as_tensor


class Execute:
    def __init__(self, rule, weights, sparse=False, **backend):
        self.rule, graph = rule, so.Graph()
        nodes = [graph.zeros(w.shape, w.dtype, str(k)) for k, w in enumerate(weights)]
        make_input = graph.sparse_input if sparse else graph.input
        self.inputs = [make_input(w.shape, w.dtype) for w in weights]
        updates = rule.make_multiple(nodes, self.inputs, graph)
        self.runtime = so.Runtime(graph, **backend or {"device": "host"})
        for node, array in zip(nodes, weights, strict=True):
            self.runtime.attach(node, array)
        self.exposed = {name: each[None] for name, each in graph.exposures.items() if None in each}
        self.executable = self.runtime.compile(updates, self.exposed.values())
        self.read, self.write = self.runtime.read, self.runtime.write
        self.save, self.load = self.runtime.save, self.runtime.load

    def step(self, grads):
        outputs = self.executable.execute(dict(zip(self.inputs, grads, strict=True)))
        return dict(zip(self.exposed, outputs, strict=True))

    def state(self, index, slot):
        return self.read(f"{index}/{self.rule.stage}/{slot}")

    def set_state(self, index, slot, value):
        self.write(f"{index}/{self.rule.stage}/{slot}", value)


class Bind(Execute):
    def __init__(self, rule, weights, sparse=False, **backend):
        self.rule, self.stepper = rule, so.bind(rule, weights, **backend)
        for name in ("step", "read", "write", "save", "load"):
            setattr(self, name, getattr(self.stepper, name))


class Torch:
    def __init__(self, rule, weights, sparse=False, **backend):
        shared = {id(w): torch.nn.Parameter(as_tensor(w)) for w in weights}
        self.params = [shared[id(w)] for w in weights]
        self.optimizer = self.make(rule, **backend)

    def make(self, rule, **backend):
        return symopt.torch.Optimizer(self.params, rule, **backend)

    def step(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            if isinstance(grad, so.SparseRows):
                indices, values = torch.as_tensor(grad.indices)[None], as_tensor(grad.values)
                grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
            param.grad = as_tensor(grad) if isinstance(grad, np.ndarray) else grad
        self.optimizer.step()
        return self.optimizer.report

    def state(self, index, slot):
        return as_array(self.optimizer.state[self.params[index]][slot], slot).copy()

    def set_state(self, index, slot, value):
        self.optimizer.state[self.params[index]][slot] = torch.tensor(value)

    def save(self, path):
        torch.save([self.params, self.optimizer.state_dict()], path)

    def load(self, path):
        params, state = torch.load(path, weights_only=True)
        for ours, saved in zip(self.params, params, strict=True):
            ours.data.copy_(saved)
        self.optimizer.load_state_dict(state)


class DropIn(Torch):
    def make(self, rule, **backend):
        cls, plain = getattr(symopt.torch, type(rule).__name__), type(rule)().values()
        changed = {name: value for name, value in rule.values().items() if value != plain[name]}
        return cls(self.params, **changed, **backend)
