"""A program that builds AdamW, steps it once, and prints its seconds and its peak memory.

It imports no peer. Its arguments are the number of tensors and their size.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

import symopt as so


def main(count: int, size: int) -> None:
    grads = [np.full(size, 0.5, np.float32) for _ in range(count)]
    start = time.perf_counter()
    graph = so.Graph()
    weights = [graph.zeros(size) for _ in grads]
    inputs = [graph.input(size) for _ in grads]
    updates = so.AdamW().make_multiple(weights, inputs, graph)
    so.Runtime(graph).compile(updates).execute(dict(zip(inputs, grads, strict=True)))
    elapsed = time.perf_counter() - start
    # getrusage would report the peak of the parent that this process was forked from.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"seconds": elapsed, "bytes": int(peak) * 1024}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
