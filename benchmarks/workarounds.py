"""What each of the CPU kernels' workarounds for XLA earns. It needs only JAX, so it can be run on a new release."""

import functools
import math
import statistics
import time
from unittest import mock

import jax
import jax.numpy as jnp

import jaxrobust as jr
from benchmarks.timing import compiled, hardware, heading, random_stack, row
from jaxrobust import aggregators
from jaxrobust.core.kernels.cpu import geometry, order, tiling

TURNS = 25

# Each workaround, and the constant that turns it off.
_OFF = {
    "Hidden offsets": (tiling, "MANY_LEAVES", math.inf),
    "Even shares": (tiling, "THREADS", 1),
    "Products in blocks": (geometry, "BLOCKS_LIMIT", 0),
    "Mixing in the loop": (tiling, "WORTH_UNROLLING", math.inf),
    "Weights in one loop": (order, "ONE_LOOP_FROM", math.inf),
}


def _tree(sizes):
    return tuple(random_stack(25, size, seed) for seed, size in enumerate(sizes))


def _weights(rule, stack):
    return rule.step(stack, rule.init(stack))[2]["weights"]


def _cases():
    yield "Hidden offsets", "median, 100 equal leaves", aggregators.median, _tree([4000] * 100)
    sizes = [64, 64, 64, 4096, 12_288, 16_384] * 12
    yield "Hidden offsets", "median, 72 leaves of 4 sizes", aggregators.median, _tree(sizes)
    masked = functools.partial(aggregators.trimmed_mean, f=3)
    rules = {
        "mean": aggregators.mean,
        "median": aggregators.median,
        "masked trimmed mean": lambda x: masked(x, present=jnp.isfinite(x[:, 0])),
    }
    for name, rule in rules.items():
        yield "Even shares", f"{name}, n=15, odd d", rule, random_stack(15, 400_001)
    for n in (13, 25, 64):
        multi_krum = functools.partial(aggregators.multi_krum, f=5)
        yield "Products in blocks", f"multi_krum, n={n}", multi_krum, random_stack(n, 200_000)
    mixed = jr.chain(aggregators.NNM(5), aggregators.TrimmedMean(5))
    yield "Mixing in the loop", "nnm,trimmed_mean, n=25", mixed, random_stack(25, 400_000)
    for n, rule in (13, mixed), (25, aggregators.Median()):
        weights = functools.partial(_weights, rule)
        yield "Weights in one loop", f"{rule.name}, n={n}", weights, random_stack(n, 200_000)


def _seconds(call):
    """The seconds on the clock and of all cores together."""
    wall, cpu = time.perf_counter(), time.process_time()
    jax.block_until_ready(call())
    return time.perf_counter() - wall, time.process_time() - cpu


def _program(function, stack):
    jax.clear_caches()
    start = time.process_time()
    return compiled(function, stack)[0], time.process_time() - start


def run() -> None:
    """Prints how many times as long each case takes without its workaround."""
    heading("Without a workaround / with it", "Workaround", "Work", "Time", "CPU time", "CPU time to compile")
    for name, work, function, stack in _cases():
        _program(function, stack)  # The first compilation also loads code.
        with_it, compile_with = _program(function, stack)
        with mock.patch.object(*_OFF[name]):
            without, compile_without = _program(function, stack)
        calls = [functools.partial(program, stack) for program in (without, with_it)]
        turns = [list(map(_seconds, calls)) for _ in range(TURNS)]
        ratios = [statistics.median(off[clock] / on[clock] for off, on in turns) for clock in (0, 1)]
        row(name, work, *(f"{ratio:.2f}" for ratio in (*ratios, compile_without / compile_with)))


if __name__ == "__main__":
    print(hardware())
    run()
