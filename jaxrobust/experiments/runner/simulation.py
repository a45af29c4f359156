"""A resolved config made concrete: its data dealt to clients, its stages built, its program checked."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrobust import federated
from jaxrobust.attacks import TrainingAttack
from jaxrobust.core.components.component import declared
from jaxrobust.core.components.composition import AttackChain
from jaxrobust.experiments.data.datasets import Dataset, Examples, load_dataset
from jaxrobust.experiments.failures import Impossible, refusals
from jaxrobust.experiments.models.classifiers import client_chunk
from jaxrobust.experiments.runner import program, stages
from jaxrobust.experiments.runner.trigger_check import trains_on
from jaxrobust.experiments.settings import catalogue, cohorts
from jaxrobust.experiments.settings.config import RunConfig
from jaxrobust.experiments.settings.format_1 import is_ours
from jaxrobust.experiments.settings.resolution import wants_root
from jaxrobust.experiments.settings.syntax import parse_rounds, parse_stage
from jaxrobust.federated.batching import shapes_of
from jaxrobust.sparsify.budget import declared_bytes

_load_dataset = functools.lru_cache(maxsize=4)(load_dataset)
_watched: dict[tuple[Any, ...], bool] = {}


class SimulatedRun:
    """Everything that one run needs. With a mesh, its rounds shard the clients."""

    def __init__(self, config: RunConfig, mesh: Mesh | None = None) -> None:
        self.config = config
        self.dataset = _load_dataset(
            config.dataset, data_dir=config.data_dir, validation_fraction=config.validation_fraction
        )
        with refusals():
            attackers = cohorts.most_attackers(config.model_dump())
            attack, self._backdoor = stages.build_attack(config.attack, attackers, self.dataset)
            rounds = config.attack_rounds if attack is not None else None
            self.cell = program.Cell(
                program=self._program(mesh),
                seed=np.uint32(config.seed),
                lr=config.lr,
                server_lr=config.server_lr,
                momentum=config.momentum or None,  # So that no memory is kept for it.
                server_optimizer=stages.build_optimizer(config.server_optimizer),
                client_optimizer=config.client_optimizer and stages.build_optimizer(config.client_optimizer),
                rule=stages.build_rule(config.rule),
                state_rule=stages.build_rule(config.state_rule),
                attack=attack,
                attack_rounds=rounds and np.array(parse_rounds(rounds, config.rounds), np.int32),
                sparsifier=stages.build_sparsifier(config.sparsify),
                clients=None,
            )
            keeps_root = wants_root(config) or "root_batch" in declared(self.cell)
            self.cell = self.cell._replace(clients=_deal(config, self.dataset, keeps_root))

    def trace(self) -> Any:
        """The training program's jaxpr. Every bound is checked on the way, and nothing is computed."""
        own = self.cell.program
        if self.config.dropout:
            # Under a mask a broken bound only skips the round, and one that a full round breaks would skip all.
            self._trace(dataclasses.replace(own, sampler=dataclasses.replace(own.sampler, dropout=0.0)))
        return self._trace(own)

    def _trace(self, settings: program.Program) -> Any:
        cell, examples = shapes_of((self.cell._replace(program=settings), self.dataset.train))
        try:
            with refusals():
                state = jax.eval_shape(program.start, cell, examples)
                return jax.make_jaxpr(program.advance)((cell, state), examples, np.int32(0))
        except Impossible as error:
            if "absent" not in str(error) or not cohorts.is_irregular(self.config.model_dump()):
                raise
            cause = "--dropout" if settings.sampler.dropout else "--byzantine-per-round random"
            raise Impossible(f"{error}. Rows are absent because of {cause}") from None

    @functools.cached_property
    def backdoor_test(self) -> Examples | None:
        return self._backdoor.test() if self._backdoor is not None and self.measures_backdoor else None

    @property
    def measures_backdoor(self) -> bool:
        """A subclass inherits `poison` whether or not its `train` uses it, so a user's own attack is watched."""
        config = self.config
        attack = self.cell.attack.stages[0] if isinstance(self.cell.attack, AttackChain) else self.cell.attack
        if self._backdoor is None or is_ours(type(attack)) or not isinstance(attack, TrainingAttack):
            return self._backdoor is not None
        # Once for all the seeds and rules of a sweep.
        case = (type(attack), config.attack, attack.f, self.cell.program.data, config.model, config.algorithm)
        if case not in _watched:
            with refusals():
                _watched[case] = self._trains_on_its_trigger()
        return _watched[case]

    def _trains_on_its_trigger(self) -> bool:
        cell, (x, y) = self.cell, self.dataset.train
        # Every example is poisoned, or a small fraction could leave the few batches here clean.
        first = self.config.attack.partition(",")[0]
        attack, backdoor = stages.build_attack(first, cell.attack.f, self.dataset, fraction=1.0)
        assert backdoor is not None
        network, sampler, key = cell.program.network, cell.program.sampler, jax.random.key(0)
        shape = (
            (sampler.batch_size,)
            if sampler.local_steps is None
            else (sampler.local_steps, sampler.batch_size)
        )
        drawn = np.random.default_rng(0).choice(np.flatnonzero(y != backdoor.poison.target), shape)
        params, model_state = jax.jit(network.init)(key, x[:1])
        client = federated.Client(
            network.loss if model_state is None else network.loss_and_state,
            params,
            Examples(*jax.device_put((x[drawn], y[drawn]))),
            cell.client_optimizer and cell.client_optimizer(learning_rate=cell.lr),
            key=key,
            model_state=model_state,
            attackers=attack.f,
            last_update=jax.tree.map(np.zeros_like, params),
        )
        return trains_on(attack, backdoor.poison, client)

    @functools.cached_property
    def model_shapes(self) -> tuple[Any, Any]:
        """Those of the parameters and of the model's state."""
        network, x = self.cell.program.network, self.dataset.train.x[:1]
        with refusals():
            shapes: tuple[Any, Any] = jax.eval_shape(lambda x: network.init(jax.random.key(0), x), x)
        return shapes

    @functools.cached_property
    def bytes_per_client(self) -> int | None:
        """What a client uploads in a round, model state included; None if the compressor does not say."""
        params, model_state = self.model_shapes
        with refusals():
            update_bytes = declared_bytes(params, self.cell.sparsifier)
        if update_bytes is None:
            return None
        state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model_state))
        return int(update_bytes + state_bytes)

    def _program(self, mesh: Mesh | None) -> program.Program:
        config = self.config
        network = stages.build_network(config.model, self.dataset.classes, self.dataset.train.x.shape[1:])
        is_sampled = config.clients_per_round != config.clients
        is_drawn = is_sampled or config.byzantine_per_round == cohorts.RANDOM
        return program.Program(
            network=network,
            sampler=federated.Sampler(
                batch_size=config.batch_size,
                local_steps=config.local_steps if config.algorithm == "fedavg" else None,
                clients=config.clients_per_round if is_sampled else None,
                attackers=config.byzantine,
                attackers_per_round=config.byzantine_per_round if is_drawn else None,
                weighted=config.weighted,
                dropout=config.dropout,
            ),
            population=config.clients,
            knowledge=config.knowledge,
            schedule=stages.build_schedule(config.schedule, config.rounds),
            data=(config.dataset, config.data_dir, config.validation_fraction),
            chunk_size=client_chunk(network.module, fedavg=config.algorithm == "fedavg"),
            mesh=mesh,
        )


def _deal(config: RunConfig, dataset: Dataset, keeps_root: bool) -> Any:
    """Which training examples each client and the server hold. The examples themselves are left out."""
    rng, total = np.random.default_rng(config.seed), len(dataset.train.y)
    if (config.root_size or 0) >= total:
        raise ValueError(f"--root-size {config.root_size} leaves none of the {total} examples; lower it")
    root = rng.choice(total, config.root_size or 0, replace=False)
    pool = np.setdiff1d(np.arange(total), root)
    if len(root):
        owners = None if dataset.client_ids is None else dataset.client_ids[pool]
        train = Examples(dataset.train.x[pool], dataset.train.y[pool])
        dataset = dataclasses.replace(dataset, train=train, client_ids=owners)
    sharing = config.byzantine if config.attacker_data == "shared" else 0
    split = catalogue.look_up(catalogue.SPLIT, parse_stage(config.split))
    shares = split.factory(dataset, clients=config.clients - sharing, rng=rng, **split.arguments)
    indices = [pool[share] for share in shares] + [pool] * sharing
    data = federated.ClientData.from_indices(
        np.arange(total), indices, root=root if keeps_root and len(root) else None
    )
    return data._replace(examples=None)
