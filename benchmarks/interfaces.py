"""Rules, chains, attacks and sparsifiers through every interface of the library, beside the fastest peer."""

import contextlib
import statistics
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust as jr
from benchmarks import peers, rules
from benchmarks.timing import Contender, alternate, heading, random_stack, row, time_once
from jaxrobust import aggregators, attacks
from jaxrobust.integrations.state_dicts import aggregate_state_dicts, attack_state_dicts

INTERFACES = ("JAX", "NumPy", "torch", "State dicts", "Flower", "optax")
WORKS = (
    *(
        "mean",
        "median",
        "trimmed_mean",
        "krum",
        "multi_krum",
        "bulyan",
        "geometric_median",
        "centered_clipping",
    ),
    *("nnm,trimmed_mean", "arc", "nnm", "alie", "tuned_alie", "top_k 10%"),
)
BYZFL_RULES = ("median", "trimmed_mean", "multi_krum")


class Size(NamedTuple):
    n: int
    d: int
    f: int
    leaves: int = 1

    def __str__(self) -> str:
        return f"{self.n} x {self.d:,}"

    def as_model(self, vector) -> dict[str, Any]:
        """Cuts the last axis into layers whose sizes span two orders of magnitude, as a network's do."""
        ends = np.cumsum(np.resize([100, 1, 30, 1, 10, 1], self.leaves))
        cuts = [0, *(ends * self.d // ends[-1]).tolist()]
        return {f"layer{i:02}": vector[..., cuts[i] : cuts[i + 1]] for i in range(self.leaves)}


SMALL, LARGE = Size(13, 1210, 2, leaves=4), Size(23, 300_007, 4, leaves=12)


class Pairing(NamedTuple):
    """A call of ours and those of the peers, which must all return the same flat values."""

    ours: Contender
    theirs: dict[str, Contender]


def stages(n, f):
    return rules.stages(n, f) | {"alie": attacks.ALIE(f, z=1.5), "tuned_alie": attacks.TunedALIE(f)}


def _flat(model) -> np.ndarray:
    return np.concatenate([peers.to_numpy(model[name]).ravel() for name in sorted(model)])


class Setting:
    """One piece of work on one stack, in the forms that the interfaces take."""

    def __init__(self, name: str, size: Size, stack: np.ndarray, peers_named: str = "") -> None:
        named = stages(size.n, size.f)
        self.name, self.size, self.stack, self.stage = name, size, stack, named[name]
        self.is_attack = isinstance(self.stage, jr.Attack)
        self.is_rule = isinstance(self.stage, jr.Aggregator) or "," in name
        self.keywords = {"against": named["nnm,trimmed_mean"]} if name == "tuned_alie" else {}
        self.known = stack[: -size.f] if self.is_attack else stack
        self.offers = [offer for offer in peers.offers(name, size.n, size.f) if peers_named in offer.label]
        self.on_arrays = {offer.label: Contender(offer.on(stack), peers.to_numpy) for offer in self.offers}

    def _on_array(self, array) -> Pairing:
        def values(result):
            return peers.to_numpy(result[0] if self.is_attack else result)

        return Pairing(
            Contender(lambda: peers.finished(self.stage(array, **self.keywords)), values), self.on_arrays
        )

    def _state_dicts(self) -> Pairing:
        import torch

        start = np.cos(np.arange(self.size.d, dtype=np.float32))
        model, *trained = (
            {name: torch.tensor(layer) for name, layer in self.size.as_model(vector).items()}
            for vector in (start, *(start + self.stack))
        )

        def ours():
            if self.is_attack:
                return attack_state_dicts(self.stage, model, trained[: len(self.known)], **self.keywords)[0]
            return aggregate_state_dicts(self.stage, model, trained)

        def values(result):
            return _flat(result) - start

        theirs = {
            offer.label: Contender(lambda offer=offer: offer.on_state_dicts(model, trained), values)
            for offer in self.offers
        }
        return Pairing(Contender(ours, values), theirs)

    def _optax(self) -> Pairing:
        tx, grads = (
            jr.as_optax(self.stage, num_clients=self.size.n),
            self.size.as_model(jnp.asarray(self.stack)),
        )
        update, state = jax.jit(tx.update), tx.init(self.size.as_model(self.stack[0]))
        return Pairing(
            Contender(lambda: update(grads, state), lambda result: _flat(result[0])), self.on_arrays
        )

    def _flower(self) -> Pairing | None:
        from benchmarks import flower

        if (pair := flower.strategies(self.size.n, self.size.f).get(self.name)) is None:
            return None
        trained = list(map(self.size.as_model, self.stack))
        ours, theirs = (flower.aggregation(strategy, trained, _flat) for strategy in pair)
        return Pairing(ours, {"Flower": theirs})

    def through(self, interface: str) -> Pairing | None:
        """None if the interface does not take this kind of work, or no peer does it."""
        if interface == "Flower":
            return self._flower() if peers.installed("flwr") else None
        if not self.offers:
            return None
        if interface == "State dicts":
            return self._state_dicts() if self.is_rule or self.is_attack else None
        if interface == "optax":
            return self._optax() if self.is_rule else None
        convert = {"JAX": jnp.asarray, "NumPy": np.array, "torch": peers.to_tensor}[interface]
        return self._on_array(convert(self.known))


class Result(NamedTuple):
    speed_up: float
    first_call_seconds: float


def _agrees(setting: Setting, ours, theirs) -> bool:
    forged = ours[None] if setting.name == "tuned_alie" else ours  # That suite compares the first of f rows.
    return rules._agrees(setting.name, "", jnp.asarray(setting.stack), setting.size.f, forged, theirs)


def measure(setting: Setting, interfaces, disagreements: list[str]) -> dict[str, Result]:
    """Each interface beside its fastest peer, whose answer it must give."""
    pairings = {name: pairing for name in interfaces if (pairing := setting.through(name))}
    everyone = dict.fromkeys(one for ours, theirs in pairings.values() for one in (ours, *theirs.values()))
    first = {contender: time_once(contender) for contender in everyone}
    # A peer's first call may load its library, so a quick one gets another chance.
    once = {
        one: time_once(one).seconds if timing.seconds < 0.05 else timing.seconds
        for one, timing in first.items()
    }
    rivals = {name: min(theirs.values(), key=once.get) for name, (_, theirs) in pairings.items()}
    times = alternate(dict.fromkeys([*(pairing.ours for pairing in pairings.values()), *rivals.values()]))
    results = {}
    for name, (ours, theirs) in pairings.items():
        if not _agrees(setting, *(one.values(first[one].result) for one in (ours, rivals[name]))):
            label = next(label for label, one in theirs.items() if one is rivals[name])
            disagreements.append(f"{setting.name} through {name} and {label} at {setting.size}")
        ratios = (other / own for own, other in zip(times[ours], times[rivals[name]], strict=True))
        results[name] = Result(statistics.median(ratios), first[ours].seconds)
    return results


def _stack(size: Size) -> np.ndarray:
    return np.array(random_stack(size.n, size.d))


def _ratio(speed_up: float | None) -> str:
    if speed_up is None:
        return ""
    text = f"{speed_up:.1f}x" if speed_up < 10 else f"{speed_up:.0f}x"
    return f"**{text}**" if speed_up < 0.95 else text


def every_interface(only, disagreements: list[str]) -> None:
    found = []
    for size in SMALL, LARGE:
        stack = _stack(size)
        # ByzFL's search takes many seconds on the large stack, which the suite of rules times.
        for name in (name for name in WORKS if (name, size) != ("tuned_alie", LARGE)):
            if (not only or name in only) and (
                results := measure(Setting(name, size, stack), INTERFACES, disagreements)
            ):
                found.append((name, size, results))
    heading(
        "Every interface, with the largest gap first", "Work", "Stack", *INTERFACES, "Slowest first call, s"
    )
    for name, size, results in sorted(found, key=lambda entry: min(entry[2].values())):
        cells = (_ratio(results[way].speed_up) if way in results else "" for way in INTERFACES)
        row(name, size, *cells, f"{max(result.first_call_seconds for result in results.values()):.1f}")


def changing_clients(name: str, size: Size, stack: np.ndarray) -> float:
    """The speed-up of 30 rounds of state dicts with 11 to 18 clients, which begin with nothing compiled."""
    import torch

    model, *trained = (
        {layer: torch.tensor(values) for layer, values in size.as_model(vector).items()}
        for vector in (0 * stack[0], *stack)
    )
    counts = np.random.default_rng(0).integers(11, 19, 30).tolist()
    rule = aggregators.MultiKrum(size.f) if name == "multi_krum" else stages(size.n, size.f)[name]

    def seconds(aggregate, counts):
        start = time.perf_counter()
        for count in counts:
            aggregate(model, trained[:count])
        return time.perf_counter() - start

    offers = [offer.on_state_dicts for offer in peers.offers(name, size.n, size.f) if "ByzFL" in offer.label]
    fastest, ratios = min(offers, key=lambda offer: seconds(offer, counts[:1])), []
    for part in np.split(
        np.array(counts), 3
    ):  # The peer compiles nothing, so a third of its rounds stands for all.
        jax.clear_caches()
        own = seconds(lambda *models: aggregate_state_dicts(rule, *models), counts)
        ratios.append(seconds(fastest, part) * sum(counts) / part.sum() / own)
    return statistics.median(ratios)


def beside_byzfl(only, disagreements: list[str]) -> None:
    models, names = Size(19, 10**6, 3, leaves=40), (*BYZFL_RULES, "arc", "clip")
    calls = [
        ("A NumPy array of {}", Size(19, 700_001, 3), "NumPy", names),
        ("A NumPy array of {}", Size(100, 79_510, 3), "NumPy", BYZFL_RULES),
        ("An eager call on a NumPy array of {}", Size(11, 650, 3), "NumPy", BYZFL_RULES),
        ("State dicts of {}, in 40 arrays", models, "State dicts", BYZFL_RULES),
        ("30 rounds of those with 11 to 18 clients, compilation included", models, None, ["multi_krum"]),
    ]
    heading("Beside ByzFL's faster form, with f = 3", "Call", *names)
    for title, size, interface, works in calls:
        stack, ratios = _stack(size), {}
        for name in (name for name in works if not only or name in only):
            if interface is None:
                ratios[name] = changing_clients(name, size, stack)
            else:
                results = measure(Setting(name, size, stack, "ByzFL"), [interface], disagreements)
                ratios[name] = results[interface].speed_up
        row(title.format(size), *(_ratio(ratios.get(name)) for name in names))


@contextlib.contextmanager
def without_persistent_cache():
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    folder = jax.config.jax_compilation_cache_dir
    try:
        jax.config.update("jax_compilation_cache_dir", None)
        reset_cache()
        jax.clear_caches()
        yield
    finally:
        jax.config.update("jax_compilation_cache_dir", folder)
        reset_cache()


def run(only) -> list[str]:
    """Prints two tables, and returns the comparisons whose answers differ."""
    if not peers.installed("torch") or not peers.installed("byzfl"):
        print("\nThe interfaces are compared with torch and ByzFL, which are not both installed.")
        return []
    disagreements: list[str] = []
    with without_persistent_cache():
        beside_byzfl(only, disagreements)
        every_interface(only, disagreements)
    return disagreements
