"""A batch's compiled programs. They are compiled ahead on spare cores, and are kept for the process's later runs."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxrobust.experiments.runner.jobs import Job
from jaxrobust.experiments.settings.imports import cached
from jaxrobust.experiments.simulation import program
from jaxrobust.experiments.simulation.assembly import Simulation
from jaxrobust.experiments.simulation.draws import draw_block
from jaxrobust.federated.batching import RunBatcher, peak_bytes, program_shape

MOST_AHEAD = 16  # The groups of runs whose programs are compiled before their turn.

_MOST_KEPT = 4 * 64  # A process has only so many memory mappings, and a program can take hundreds.
_SMALL_BYTES = 2**25


class _Program:
    """A jitted function. To prepare it only fills jax's own cache, so a call is the same with or without that."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self._compiling: Job[Any] | None = None

    def prepare(self, *shapes: Any) -> Any:
        """Begin to compile, and return the shapes of the result."""
        traced, began = self._jitted.trace(*shapes), time.thread_time()
        lowered = traced.lower()  # What takes long to lower takes long to compile.
        self._compiling = self._compiling or Job(lowered.compile, cost=time.thread_time() - began)
        return traced.out_info

    def __call__(self, *arguments: Any) -> Any:
        compiling, self._compiling = self._compiling, None
        if compiling:
            with contextlib.suppress(Exception):  # The call meets the same fault.
                compiling.result()
        return self._jitted(*arguments)


class Programs:
    """The functions of `program` for a batch of runs like this one. A run that is `alone` compiles on all cores."""

    def __init__(self, run: Simulation, batcher: RunBatcher, *, alone: bool = False) -> None:
        self.batcher, self._cell, self._examples = batcher, run.cell, run.dataset.train
        shape = program_shape((run.cell, run.dataset.train))
        options = _cpu_options(_is_small(*shape), alone) if jax.default_backend() == "cpu" else ()
        self.first_model = _kept(batcher, program.first_model, options, run.network)
        self.draw_block = _kept(batcher, draw_block, options, program_shape(run.cell.lottery))
        self.start, self.advance, self.models = (
            _kept(batcher, function, options, shape)
            for function in (program.start_from, program.advance, program.models)
        )

    def prepare(self) -> None:
        """Begin to compile. Hosts must compile in one order, and a sharded run lays out its own state."""
        if jax.process_count() > 1 or self._cell.program.mesh is not None:
            return
        batcher = self.batcher
        cells, seeds = batcher.stack([self._cell]), batcher.stack([self._cell.model_seed])
        examples, count = batcher.shared_shapes(self._examples), np.int32(0)
        with contextlib.suppress(Exception):  # The runs meet the same fault when their turn comes.
            model = batcher.stacked_shapes(self.first_model.prepare(seeds, examples))
            state = batcher.stacked_shapes(self.start.prepare((cells, model), examples))
            lotteries = batcher.stack([self._cell.lottery])
            block = lotteries and batcher.stacked_shapes(self.draw_block.prepare(lotteries, examples, count))
            self.advance.prepare((cells, state, block), examples, count, count)
            self.models.prepare((cells, state), examples)


@functools.lru_cache(maxsize=_MOST_KEPT)
def _kept(
    batcher: RunBatcher, function: Callable[..., Any], options: tuple[Any, ...], shape: Hashable
) -> _Program:
    """One for each shape of its inputs, so that what has gone longest without use can be freed."""
    return _Program(batcher.map(function, dict(options)))


@cached
def _is_small(structure: Any, leaves: tuple[Any, ...]) -> bool:
    """Whether a round is so little work that compiling takes longer than thousands of rounds.

    How XLA compiles changes the rounding, so it must depend neither on a run's length nor on the runs beside it.
    """
    return peak_bytes(program.traced(*jax.tree.unflatten(structure, leaves))[0].jaxpr) <= _SMALL_BYTES


def _cpu_options(is_small: bool, alone: bool) -> tuple[tuple[str, Any], ...]:
    """XLA's options, less those that the user's XLA_FLAGS set. Those of a small round halve its compilation."""
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if is_small:
        options = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
        options |= {} if alone else {"xla_cpu_parallel_codegen_split_count": 1}
    if is_small and jax.__version_info__ < (
        0,
        11,
    ):  # The older code generator, which YNNPACK only slows down.
        options |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    return tuple(pair for pair in options.items() if pair[0] not in os.environ.get("XLA_FLAGS", ""))
