"""Rules beside the straightforward form that one would write in torch from their papers."""

import jax
import numpy as np

from benchmarks import peers
from benchmarks.timing import heading, milliseconds, random_stack, row, time_call, time_jax
from tests.toy_problem import needed_by

N, D, F = 25, 431_080, 5


def run(only) -> list[str]:
    """Prints a table, and returns the rules whose two answers differ."""
    if not peers.installed("torch"):
        print("\nThese rules are compared with torch, which is not installed.")
        return []
    import torch

    from benchmarks import torch_distance_rules, torch_sign_rules

    stack, disagreements = random_stack(N, D), []
    tensor = torch.from_numpy(np.array(stack))
    heading(
        f"Rules beside their paper's form in torch, at n={N}, d={D:,}, f={F}",
        "Rule",
        "ms",
        "Compile s",
        "Straightforward ms",
        "Speed-up",
    )
    cases = torch_distance_rules.cases(N, D, F) | torch_sign_rules.cases(N, D, F)
    for name, (stage, straightforward) in cases.items():
        if only and name not in only:
            continue
        context = {"key": jax.random.key(0)} | needed_by(stage, stack)
        mine = time_jax(lambda x, context, stage=stage: stage(x, **context), stack, context)
        theirs = time_call(lambda straightforward=straightforward: straightforward(tensor))
        expected = peers.to_numpy(theirs.result)
        if not np.linalg.norm(mine.result - expected) <= 1e-2 * np.linalg.norm(expected):
            disagreements.append(f"{name} and its straightforward form")
        speed_up = f"{theirs.seconds / mine.seconds:.1f}x"
        row(
            name,
            milliseconds(mine.seconds),
            f"{mine.compile_seconds:.1f}",
            milliseconds(theirs.seconds),
            speed_up,
        )
    return disagreements
