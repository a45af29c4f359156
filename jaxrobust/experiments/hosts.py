"""Several hosts run the same program, and the first of them keeps all the files."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from jaxrobust.experiments.errors import UserError

T = TypeVar("T")


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join the other hosts. On a TPU slice or under SLURM, jax finds all three arguments itself."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if all(given) else None,
            # Listen where the user said, rather than on every interface.
            coordinator_bind_address=coordinator,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"cannot join the other hosts ({error}); give each process --coordinator HOST:PORT, "
            "--processes N and its own --process-id"
        ) from None
    if collectives_can_deadlock() and jax.process_count() > 1:
        raise UserError(
            f"collectives between CPU hosts can deadlock on jax {jax.__version__}; "
            "install jax 0.12.2 or later, or split a sweep with --shard, which needs none"
        )


def collectives_can_deadlock() -> bool:
    """These releases of jax hang between CPU hosts, and nearly always in programs from the compilation cache."""
    return (0, 12) <= jax.__version_info__ < (0, 12, 2) and jax.default_backend() == "cpu"


def is_writer() -> bool:
    return jax.process_index() == 0


def on_writer(action: Callable[..., T], *arguments: Any) -> T:
    """Do `action` on the first host only. Every host gets its result or its error, so all stay in step."""
    if jax.process_count() == 1:
        return action(*arguments)
    outcome: Any = None
    if is_writer():
        try:
            outcome = action(*arguments)
        except (UserError, OSError) as error:
            outcome = error
    outcome = _broadcast(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    result: T = outcome
    return result


def _broadcast(value: Any) -> Any:
    message = pickle.dumps(value)
    # Each length of buffer costs a compilation, so lengths are powers of two.
    bits = int(broadcast_one_to_all(np.array(len(message).bit_length(), np.int32)))
    padded = np.frombuffer(message.ljust(2**bits)[: 2**bits], np.uint8)
    return pickle.loads(broadcast_one_to_all(padded).tobytes())
