"""The matrix rules as they are published, in float64 and with no code of symopt's."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def newton_schulz(x, steps=5):
    x = x.astype(np.float64) / max(np.linalg.norm(x.astype(np.float64)), 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def flat(x):
    return x.reshape(len(x) if x.ndim else 1, int(np.prod(x.shape[1:])))


def muon(w, grads, lr, weight_decay=0.1, momentum=0.95):
    w, buffer, (rows, columns) = w.astype(np.float64), 0, flat(w).shape
    for g in (g.astype(np.float64) for g in grads):
        buffer = momentum * buffer + (1 - momentum) * g
        direction = newton_schulz(flat(momentum * buffer + (1 - momentum) * g))
        scale = max(1, rows / max(columns, 1)) ** 0.5
        w = w * (1 - lr * weight_decay) - lr * scale * direction.reshape(w.shape)
        yield w


def shampoo(w, grads, lr, betas, matrix_eps, precondition_frequency, max_precondition_dim):
    (beta1, beta2), m, v, shape = betas, 0, 0, flat(w).shape
    axes = [k for k in (0, 1) if min(shape) > 1 and shape[k] <= max_precondition_dim]
    factors, roots = dict.fromkeys(axes, 0), {}
    for t, g in enumerate((flat(g).astype(np.float64) for g in grads), 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        direction = mean = m / (1 - beta1**t)
        adam = mean / (np.sqrt(v / (1 - beta2**t)) + 1e-8)
        for k in axes:
            factors[k] = beta2 * factors[k] + (1 - beta2) * np.tensordot(g, g, (1 - k, 1 - k))
            if (t - 1) % precondition_frequency == 0:
                u, s, _ = np.linalg.svd(factors[k])
                roots[k] = u * (s + matrix_eps * s[0]) ** (-0.5 / len(axes)) @ u.T
            direction = direction @ roots[k] if k else roots[k] @ direction
        direction = direction * np.linalg.norm(adam) / np.linalg.norm(direction) if axes else adam
        w = w - lr * direction.reshape(w.shape)
        yield w
