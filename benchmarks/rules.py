"""Each rule beside its peers, beside the obvious jax.numpy, and beside one read of the stack."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust as jr
from benchmarks import peers
from benchmarks.obvious import OBVIOUS
from benchmarks.timing import heading, milliseconds, random_stack, row, time_call, time_jax
from jaxrobust import aggregators, attacks, sparsify

HEADLINE = ["median", "trimmed_mean", "multi_krum", "geometric_median", "nnm,trimmed_mean"]


def stages(n, f):
    """Our stages by name, with the settings that reproduce the peers'."""
    mixed = jr.chain(aggregators.NNM(f), aggregators.TrimmedMean(f))
    single = [
        aggregators.Mean(),
        aggregators.FiniteMean(),
        aggregators.NanMean(),
        aggregators.Median(),
        aggregators.TrimmedMean(f),
        aggregators.MeaMed(f),
        aggregators.Phocas(f),
        aggregators.SignMajority(),
        aggregators.Condense(),
        aggregators.Krum(f, neighbors=n - f - 1),
        aggregators.MultiKrum(f, neighbors=n - f - 1),
        aggregators.Bulyan(f),
        aggregators.GeometricMedian(iterations=8, smoothing=0.1, init="zero"),
        aggregators.CenteredClipping(radius=100.0, iterations=3),
        aggregators.ClippedMean(radius=100.0, noise_std=0.01),
        aggregators.MDA(f),
        aggregators.SMEA(f),
        aggregators.CAF(f),
        aggregators.MoNNA(f),
        aggregators.CGE(f),
        aggregators.Aksel(),
        aggregators.DnC(f),
        aggregators.SignGuard(),
        aggregators.FLTrust(),
        aggregators.FLAME(),
        aggregators.FoolsGold(),
        aggregators.Clip(radius=100.0),
        aggregators.ARC(f),
        aggregators.NNM(f),
        aggregators.Bucketing(size=2),
    ]
    named = {stage.name: stage for stage in single} | {"nnm,trimmed_mean": mixed}
    return named | {f"top_k {share:.0%}": sparsify.TopK(share) for share in (0.01, 0.1)}


def as_work(stage):
    return lambda x: stage(x, key=jax.random.key(0), server_update=jax.tree.map(lambda leaf: leaf[0], x))


def ours(n, f):
    named = stages(n, f)
    work = {name: as_work(stage) for name, stage in named.items()}
    return work | {"tuned_alie": lambda x: attacks.tuned_alie(x[:-f], f=f, against=named["nnm,trimmed_mean"])}


def _agrees(name, label, stack, f, result, theirs) -> bool:
    if name == "tuned_alie":  # two searches need not end at one row, but ours must do as much damage
        rule, honest = ours(len(stack), f)["nnm,trimmed_mean"], stack[:-f]
        damage = [
            jnp.linalg.norm(rule(jnp.vstack([honest, *[x] * f])) - honest.mean(0))
            for x in (result[0], theirs)
        ]
        return bool(damage[0] >= 0.97 * damage[1])
    if (name, label) == ("median", "ByzPy"):
        result = aggregators.median(stack, even="lower")
    return bool(np.linalg.norm(result - theirs) <= 1e-2 * np.linalg.norm(theirs))


def compare(n, d, f, names, obvious=True) -> list[str]:
    """Prints a table, and returns the comparisons whose answers differ."""
    stack, work, disagreements = random_stack(n, d), ours(n, f), []
    read = time_jax(jnp.matmul, jnp.ones(n), stack).seconds
    copy = time_jax(jnp.negative, stack).seconds
    title = (
        f"n={n}, d={d:,}, f={f}. One read takes {milliseconds(read)} ms, and a copy {milliseconds(copy)} ms"
    )
    heading(
        title,
        "Work",
        "ms",
        "Reads",
        "Compile s",
        "Temporary / stack",
        "Fastest peer",
        "Speed-up",
        "Over each peer",
        "Over plain jnp",
    )
    for name in names or work:
        mine = time_jax(work[name], stack)
        # At this d the peers' exact searches take minutes; they are compared on a narrow stack.
        others = [] if name in ("mda", "smea") and d > 10_000 else peers.calls(name, stack, f)
        timings = {label: time_call(call) for label, call in others}
        fastest = min(timings, key=lambda label: timings[label].seconds, default=None)
        if obvious and name in OBVIOUS:
            timings["jnp"] = time_jax(lambda x, name=name: OBVIOUS[name](x, f), stack)
        for label, theirs in timings.items():
            if not _agrees(name, label, stack, f, mine.result, peers.to_numpy(theirs.result)):
                disagreements.append(f"{name} and {label} at n={n}")
        ratios = {label: f"{theirs.seconds / mine.seconds:.1f}x" for label, theirs in timings.items()}
        row(
            name,
            milliseconds(mine.seconds),
            f"{mine.seconds / read:.0f}",
            f"{mine.compile_seconds:.1f}",
            f"{mine.temporary_bytes / stack.nbytes:.2f}",
            f"{fastest}, {milliseconds(timings[fastest].seconds)} ms" if fastest else "",
            ratios.get(fastest, ""),
            ", ".join(f"{label} {ratio}" for label, ratio in ratios.items() if label not in (fastest, "jnp")),
            ratios.get("jnp", ""),
        )
    return disagreements


def run(only) -> list[str]:
    def chosen(names):
        return [name for name in names if not only or name in only]

    sizes = [
        (25, 431_080, 5, chosen(ours(25, 5)), True),
        (64, 65_536, 8, chosen(HEADLINE), False),
        (256, 65_536, 50, chosen(HEADLINE[:4]), False),
        (30, 2048, 10, chosen(["mda"]), False),
        (16, 2048, 3, chosen(["smea"]), False),
    ]
    return [problem for size in sizes if size[3] for problem in compare(*size)]
