"""Many rounds under one `scan`."""

import jax
from jax import Array, lax

from jaxrobust.core.components.checks import check_count
from jaxrobust.federated.data import ClientData
from jaxrobust.federated.phases import Round
from jaxrobust.federated.sampling import Sampler
from jaxrobust.federated.state import RoundState


def train(
    round_: Round,
    state: RoundState,
    data: ClientData,
    *,
    sampler: Sampler,
    key: Array,
    rounds: int,
    remat: bool = False,
) -> tuple[RoundState, dict[str, Array]]:
    """Runs so many rounds as one program, and returns the last state and the metrics of each.

    A round's randomness comes from `key` and the round's number, so a run cut into several calls with the same
    key is the same run. With `remat`, `jax.grad` through the rounds stores only their states, and computes each
    round again on the way back.
    """
    if (sampler.local_steps is None) != (round_._setup.client_optimizer is None):
        raise ValueError(
            "local_steps in the Sampler and client_optimizer in make_round go together; pass both or neither"
        )
    population = len(data.sizes)
    drawn = sampler._attackers_in_round(population)
    attack = round_._attacker(state.params, jax.eval_shape(sampler.draw, data, key).batches)
    if attack is not None and sampler.attackers and drawn != attack.f:
        most = "up to " if sampler.attackers_per_round == "random" else ""
        raise ValueError(
            f"the attack has f={attack.f}, but the Sampler puts {most}{drawn} attackers in a round; make the two agree"
        )
    if (held := round_._population(state) or population) < population:
        raise ValueError(
            f"the state is for {held} of {population} clients; pass population={population} to init"
        )

    def one_round(state: RoundState, _: None) -> tuple[RoundState, dict[str, Array]]:
        draw_key, step_key = jax.random.split(jax.random.fold_in(key, state.round))
        return round_.step(state, key=step_key, **sampler.draw(data, draw_key)._asdict())

    body = jax.checkpoint(one_round, prevent_cse=False) if remat else one_round
    return lax.scan(body, state, length=check_count("train", "rounds", rounds))
