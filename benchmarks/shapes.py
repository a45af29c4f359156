"""How time and memory change with the tree, with d and with n, and what a gradient costs."""

import itertools
import math

import jax
import jax.numpy as jnp

from benchmarks.rules import HEADLINE, ours
from benchmarks.timing import heading, milliseconds, random_stack, row, time_in_turns, time_jax

_COUNTS = (3, 8, 16, 32, 64, 65, 128, 256, 1000)


def resnet18_shapes():
    """The parameters of ResNet-18 for CIFAR-10: each kernel, then its normalisation's scale and bias."""
    kernels, inputs = [(3, 3, 3, 64)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        kernels += [(3, 3, inputs, width), (3, 3, width, width)]
        kernels += [(1, 1, inputs, width)] if inputs != width else []
        inputs = width
    return [*(shape for kernel in kernels for shape in (kernel, kernel[-1:], kernel[-1:])), (512, 10), (10,)]


def _as_tree(stack, sizes):
    return tuple(jnp.split(stack, list(itertools.accumulate(sizes))[:-1], axis=1))


def trees(only):
    work, sizes = ours(25, 5), list(map(math.prod, resnet18_shapes()))
    heading(
        f"Trees and widths at n=25. The ResNet-18 tree has {len(sizes)} leaves and {sum(sizes):,} values",
        "Work",
        "Compile, 100 leaves / 1",
        "Time, ResNet-18 / flat",
        "Its temporary / stack",
        "Time, 10 d / d",
        "Temporary, 10 d / d",
        "Gradient / forward",
        "Gradient / (forward + a copy)",
    )
    small, wide, large = (random_stack(25, d) for d in (431_000, 4_310_000, sum(sizes)))
    hundred, resnet = _as_tree(small, [4310] * 100), _as_tree(large, sizes)
    jax.block_until_ready((wide, hundred, resnet))
    for name in only or HEADLINE:
        rule = work[name]
        flat, leaves, ten, big, tree, gradient, copy = time_in_turns(
            *((rule, x) for x in (small, hundred, wide, large, resnet)),
            (jax.grad(lambda x, rule=rule: jnp.sum(rule(x) ** 2)), small),
            (jnp.negative, small),
        )
        row(
            name,
            f"{leaves.compile_seconds / flat.compile_seconds:.1f}",
            f"{tree.seconds / big.seconds:.2f}",
            f"{tree.temporary_bytes / large.nbytes:.2f}",
            f"{ten.seconds / flat.seconds:.1f}",
            f"{ten.temporary_bytes / flat.temporary_bytes:.1f}" if flat.temporary_bytes else "none",
            f"{gradient.seconds / flat.seconds:.1f}",
            f"{gradient.seconds / (flat.seconds + copy.seconds):.1f}",
        )


def scaling(only, plot=None):
    names, d = only or HEADLINE, 32_768
    heading(f"Milliseconds (compile seconds) at d={d:,}, f = n / 5", "n", *names)
    table = []
    for n in _COUNTS:
        table.append([time_jax(ours(n, n // 5)[name], random_stack(n, d)) for name in names])
        row(n, *(f"{milliseconds(t.seconds)} ({t.compile_seconds:.1f})" for t in table[-1]))
    if plot:
        _plot(table, names, d, plot)


def _plot(table, names, d, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    run, build = figure.subplots(1, 2)
    for name, timings in zip(names, zip(*table, strict=True), strict=True):
        run.loglog(_COUNTS, [t.seconds * 1e3 for t in timings], ".-", label=name)
        build.semilogx(_COUNTS, [t.compile_seconds for t in timings], ".-")
    run.set(xlabel="clients", ylabel="milliseconds", title=f"Run time at d={d:,}")
    build.set(xlabel="clients", ylabel="seconds", title="Compile time", ylim=0)
    run.legend(fontsize=8)
    figure.savefig(path, dpi=110)
