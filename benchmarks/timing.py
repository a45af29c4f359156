"""Timing a function, and printing tables."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

BUDGET_SECONDS = 0.5
TURNS = 9


class Timing(NamedTuple):
    seconds: float
    result: Any
    compile_seconds: float = 0.0
    temporary_bytes: int = 0


def time_call(call) -> Timing:
    """The median of up to 21 calls after a first, which counts only if it is too slow to repeat."""
    times, began = [], time.perf_counter()
    while len(times) < 22 and (
        not times or time.perf_counter() - began < BUDGET_SECONDS or (len(times) < 3 and times[0] < 0.7)
    ):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times[1:] or times), result)


class Contender(NamedTuple):
    """A call to time, how to read its result, and what makes its argument beforehand if it uses that up."""

    call: Callable[..., Any]
    values: Callable[[Any], Any]
    prepare: Callable[[], Any] | None = None


def time_once(contender: Contender) -> Timing:
    arguments = [contender.prepare()] if contender.prepare else []
    start = time.perf_counter()
    result = jax.block_until_ready(contender.call(*arguments))
    return Timing(time.perf_counter() - start, result)


def alternate(contenders, turns=5) -> dict[Contender, list[float]]:
    """Each contender's time in each turn, which is the median of as many calls as fit in 25 ms."""
    times = {contender: [] for contender in contenders}
    for _ in range(turns):
        for contender, own in times.items():
            if own and own[0] > 1:  # A call of seconds varies little, and would hold up the suite.
                own.append(own[0])
                continue
            calls, end = [], time.perf_counter() + 0.025
            while time.perf_counter() < end or not calls:
                calls.append(time_once(contender).seconds)
            own.append(statistics.median(calls))
    return times


def compiled(function, *args):
    """The program, and the seconds that tracing and compiling took."""
    jax.block_until_ready(args)
    start = time.perf_counter()
    program = jax.jit(lambda *inputs: function(*inputs)).lower(*args).compile()
    return program, time.perf_counter() - start


def time_jax(function, *args) -> Timing:
    program, compile_seconds = compiled(function, *args)
    seconds, result, *_ = time_call(lambda: program(*args))
    return Timing(seconds, result, compile_seconds, program.memory_analysis().temp_size_in_bytes)


def time_in_turns(*cases) -> list[Timing]:
    """Times `(function, argument)` pairs in turn, so that a drift in the machine's speed cancels in their ratios."""
    programs, times = [compiled(*case) for case in cases], [[] for _ in cases]
    for _ in range(TURNS):
        for (program, _), (_, argument), own in zip(programs, cases, times, strict=True):
            jax.block_until_ready(
                program(argument)
            )  # The previous case has evicted this one's data from the caches.
            start = time.perf_counter()
            jax.block_until_ready(program(argument))
            own.append(time.perf_counter() - start)
    return [
        Timing(statistics.median(own), None, compile_seconds, program.memory_analysis().temp_size_in_bytes)
        for (program, compile_seconds), own in zip(programs, times, strict=True)
    ]


def random_stack(n, d, seed=0):
    """Rows of different lengths. With equal ones all distances nearly tie, and rounding picks the neighbours."""
    return jax.random.normal(jax.random.key(seed), (n, d)) * jnp.linspace(0.5, 1.5, n)[:, None]


def hardware() -> str:
    name = jax.devices()[0].device_kind
    if name == "cpu":
        info = Path("/proc/cpuinfo")
        models = [
            line.split(":")[1].strip()
            for line in (info.read_text() if info.exists() else "").splitlines()
            if line.startswith("model name")
        ]
        name = f"{len(models)} cores of {models[0]}" if models else platform.processor()
    return f"{name}, jax {jax.__version__}, Python {platform.python_version()}"


def milliseconds(seconds) -> str:
    return f"{seconds * 1e3:.1f}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def heading(title, *columns) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
