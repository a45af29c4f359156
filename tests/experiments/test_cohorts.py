"""Rounds that differ: a random number of attackers, and clients that drop out."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.failures import Impossible
from jaxrobust.experiments.results import load_rounds
from jaxrobust.experiments.runner import training
from jaxrobust.experiments.runner.simulation import cautions
from jaxrobust.experiments.settings.config import make_config
from jaxrobust.experiments.settings.grid import expand_grid
from jaxrobust.experiments.settings.resolution import resolve
from jaxrobust.experiments.store.identity import run_id
from tests.experiments.command_line import cli_fixture, column, table  # noqa: F401
from tests.experiments.stored_runs import write_run
from tests.experiments.test_report import figures_of
from tests.experiments.test_resume import fail_in_evaluation
from tests.experiments.test_simulation import simulate

DRAWN = {"clients": 30, "clients_per_round": 8, "byzantine": 6, "byzantine_per_round": "random"}
RUN = "run --model logistic --clients 30 --clients-per-round 8 --byzantine 6 --byzantine-per-round random"
RUN += " --dropout 0.25 --attack ipm --attack-rounds 3- --rule multi_krum:f=1 --rounds 40 --eval-every 10"


def test_a_cross_device_run_counts_what_happened_in_its_rounds(cli, caplog, monkeypatch):
    monkeypatch.setattr(training, "_WORK_PER_SAVE", 0)
    with jax.log_compiles():
        out = cli(f"{RUN} --out run").out
    assert caplog.text.count("Compiling jit(advance)") == 1
    assert "1.6 Byzantine on average; each drops out of a round with probability 0.25" in out

    rounds, weights, last = load_rounds("run"), table("run/weights.csv"), table("run/metrics.csv")[-1]
    present = [set(row["clients"]) - set(row["absent"]) for row in rounds]
    byzantine = [{client for client in clients if client >= 24} for clients in present]
    assert {0, 1, 2, 3} <= set(map(len, byzantine))
    assert 0.65 < np.mean([len(clients) / 8 for clients in present]) < 0.85
    assert [set(row["attackers"]) for row in rounds] == [set(), set(), *byzantine[2:]]
    too_few = [len(clients) < 2 * 1 + 3 for clients in present]
    assert [row["skipped"] for row in rounds] == too_few
    assert int(last["skipped_rounds"]) == sum(too_few) > 0
    assert int(last["bytes_sent"]) == sum(map(len, present)) * 4 * 650

    theirs = []
    for row, stored, clients in zip(rounds, weights, byzantine, strict=True):
        shares = {client: float(stored[f"slot_{slot}"]) for slot, client in enumerate(row["clients"])}
        assert not any(shares[client] for client in row["absent"])
        assert sum(shares.values()) == pytest.approx(0 if row["skipped"] else 1, abs=1e-5)
        theirs.append(sum(shares[client] for client in clients))
    np.testing.assert_allclose(column("run/weights.csv", "byzantine_weight"), theirs, atol=1e-5)
    aggregated = np.array(theirs)[30:][~np.array(too_few)[30:]]
    assert float(last["byzantine_weight"]) == pytest.approx(aggregated.mean(), abs=1e-5)

    [squares] = figures_of("run")["got_through"].axes[0].collections
    centres = [tuple(path.vertices[:4].mean(0)) for path in squares.get_paths()]
    assert centres == [(i + 1, client) for i, clients in enumerate(present) for client in sorted(clients)]
    drawn = sum(
        share for (_, client), share in zip(centres, squares.get_array(), strict=True) if client >= 24
    )
    assert drawn == pytest.approx(100 * sum(theirs), rel=1e-4)

    with pytest.MonkeyPatch.context() as patch:
        fail_in_evaluation(patch, 3, KeyboardInterrupt())
        cli(f"{RUN} --out cut", status=130)
    shutil.copytree("cut", "lost")
    Path("lost/rounds.csv").unlink()
    assert "after round 20" in cli(f"{RUN} --out cut").out
    assert "lacks rounds up to 20" in cli(f"{RUN} --out lost").out
    for name in ("metrics.csv", "weights.csv", "rounds.csv"):
        assert table(f"cut/{name}") == table(f"lost/{name}") == table(f"run/{name}")


@pytest.mark.slow
@pytest.mark.optimised
def test_multi_krum_finds_the_attackers_among_clients_who_come_and_go(cli):
    cli(
        "run --clients 200 --clients-per-round 20 --byzantine 20 --byzantine-per-round random --dropout 0.1 "
        "--tolerate 5 --attack ipm:epsilon=10 --rule multi_krum --out run"
    )
    assert column("run/metrics.csv", "test_accuracy")[-1] > 0.9
    assert column("run/metrics.csv", "detection_recall")[-1] > 0.9


@pytest.mark.slow
def test_an_attack_that_lacks_rows_is_owned_up_to(cli):
    flags = "--model logistic --clients 6 --byzantine 2 --dropout 0.3 --attack alie:z=1 --knowledge own"
    out = cli(f"run {flags} --weighted --split dirichlet --rounds 30 --out run").out
    rounds = load_rounds("run")
    assert {tuple(row["clients"]) for row in rounds} == {tuple(range(6))}
    counts = [len({4, 5} - set(row["absent"])) for row in rounds]
    assert f"in {counts.count(1)} of the {30 - counts.count(0)} rounds" in out  # One row has no deviation.
    assert [len(row["attackers"]) for row in rounds] == [2 * (count == 2) for count in counts]

    sizes = np.asarray(simulate(clients=6, byzantine=2, split="dirichlet").cell.clients.sizes)
    for row, stored in zip(rounds, table("run/weights.csv"), strict=True):
        reported = np.where(np.isin(range(6), row["absent"]), 0, sizes)
        honest = [float(stored[f"slot_{client}"]) for client in range(4)]
        np.testing.assert_allclose(honest, reported[:4] / max(reported.sum(), 1), atol=1e-5)


@pytest.mark.slow
def test_a_backdoor_gets_through_when_its_attackers_are_drawn(cli):
    flags = "--model logistic --clients 20 --clients-per-round 5 --byzantine 2 --byzantine-per-round random"
    cli(f"run {flags} --dropout 0.1 --attack model_replacement --local-steps 5 --rounds 60 --out run")
    assert min(column("run/metrics.csv", name)[-1] for name in ("backdoor_accuracy", "test_accuracy")) > 0.75


def test_random_is_one_word_and_the_tolerance_is_in_proportion():
    config = resolve(make_config(DRAWN | {"byzantine_per_round": " Random ", "rule": "krum"}))
    assert (config.byzantine_per_round, config.tolerate, config.rule) == ("random", 2, "krum:f=2:power=2.0")
    assert run_id(config) != run_id(config.model_copy(update={"dropout": 0.1}))
    cells = expand_grid({"grid": {"byzantine_per_round": ["0-1", "random"]}}, {})
    assert [make_config(cell.settings).byzantine_per_round for cell in cells] == [0, 1, "random"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"byzantine_per_round": "randm"}, "a whole number, or random"),
        ({"byzantine_per_round": -1}, "greater than or equal to 0"),
        ({"dropout": 1}, "--dropout.*less than 1"),
        ({"byzantine": 0, "attack": "ipm"}, "an attack needs attackers"),
    ],
)
def test_wrong_settings_are_explained(settings, message):
    with pytest.raises(UserError, match=message):
        resolve(make_config(DRAWN | settings))


def blind(updates):
    return jax.tree.map(lambda leaf: leaf[0], updates)


def echo(honest, *, f):
    return jax.tree.map(lambda leaf: leaf[:f], honest)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dropout": 0.1, "rule": "krum:f=3"}, r"krum needs n >= 2f \+ 3, got n=7"),
        ({"dropout": 0.1, "rule": "smea"}, "smea.*use caf.*because of --dropout"),
        ({"dropout": 0.1, "rule": f"{__name__}.blind"}, "keyword `present`.*because of --dropout"),
        (DRAWN | {"attack": f"{__name__}.echo"}, "keyword `present`.*--byzantine-per-round random"),
    ],
)
def test_a_stage_that_could_not_run_is_refused(settings, message):
    with pytest.raises(Impossible, match=message):
        simulate(**settings).trace()


def test_a_chain_that_begins_by_training_can_attack_a_random_cohort():
    simulate(**DRAWN | {"attack": "label_flip,sign_flip"}).trace()


def test_the_caution_gives_the_chance_of_too_many_attackers():
    rng = np.random.default_rng(0)
    drawn = rng.permuted(np.tile(np.arange(30, dtype=np.int8), (400_000, 1)), axis=1)[:, :8]
    answering = rng.random(drawn.shape) >= 0.25
    attackers, clients = (answering & (drawn >= 24)).sum(1), answering.sum(1)
    skipped = clients <= 2
    warnings = cautions(simulate(**DRAWN, dropout=0.25, rule="cge:f=1"))
    shares = [float(re.search(r"about ([\d.]+)%", warning)[1]) for warning in warnings]
    assert shares[0] == pytest.approx(100 * np.mean(skipped), abs=0.03)
    assert shares[1:] == pytest.approx([100 * np.mean((attackers > 1) & ~skipped)], abs=0.25)
    assert cautions(simulate(**DRAWN, dropout=0.25)) == []


def test_the_default_tolerance_keeps_the_heatmap_whole(tmp_path):
    for byzantine, tolerate in ((6, 2), (12, 3)):
        settings = DRAWN | {"byzantine": byzantine, "tolerate": tolerate, "rule": f"krum:f={tolerate}"}
        write_run(tmp_path, byzantine / 20, **settings).joinpath("weights.csv").unlink()
    figures = [text.get_text() for text in figures_of(tmp_path)["heatmap"].axes[0].texts]
    assert figures == ["30.0†", "60.0"]  # Some rounds of the first run hold more attackers than its f.


@pytest.mark.slow
def test_vmapped_runs_keep_their_own_records(cli):
    Path("grid.toml").write_text("[grid]\nseed = [1, 0]")
    cli(RUN.replace("run", "sweep grid.toml --width 2 --out sweep", 1))
    cli(f"{RUN} --out alone")
    alone = load_rounds("alone")
    assert [row for row in load_rounds("sweep") if row["run_id"] == alone[0]["run_id"]] == alone
    other, same = table("sweep/results.csv")
    for name in ("skipped_rounds", "bytes_sent", "detection_precision", "detection_recall", "detection_fpr"):
        assert same[name] == table("alone/metrics.csv")[-1][name]
    assert (other["dropout"], other["bytes_sent"] == same["bytes_sent"]) == ("0.25", False)
