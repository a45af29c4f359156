"""The models that runs keep, starting from them, and the options of local training on the command line."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_digits

from jaxrobust.experiments.datasets import load_dataset
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.results import load_results
from jaxrobust.experiments.trained import load_model
from tests.experiments.command_line import SMALL, cli_fixture, column, contents, table  # noqa: F401

PLAIN = "--model logistic --clients 5"


def kernel(folder):
    return np.asarray(load_model(folder).params["Dense_0"]["kernel"])


def accuracy(model, examples):
    return np.mean(model.outputs(examples.x).argmax(axis=1) == examples.y)


def test_a_run_keeps_its_final_model_and_its_best(cli):
    cli(
        "run --model logistic --clients 5 --byzantine 2 --attack ipm:epsilon=10 --attack-rounds 21- "
        "--rounds 30 --eval-every 5 --out run"
    )
    digits, validation = load_dataset("digits"), column("run/metrics.csv", "val_accuracy")
    final, best = load_model("run"), load_model("run", best=True)
    assert (final.round, best.round) == (30, 5 + 5 * np.argmax(validation))
    assert accuracy(best, digits.validation) == max(validation) > validation[-1] + 0.2
    assert accuracy(final, digits.test) == column("run/metrics.csv", "test_accuracy")[-1]
    stored = load_digits()
    shutil.move("run/best.safetensors", "moved.safetensors")
    assert np.mean(load_model("moved.safetensors").predict(stored.images) == stored.target) > 0.7
    with pytest.raises(UserError, match="shape"):
        final.outputs(np.ones((3, 64)))


def test_a_run_starts_from_a_folder_or_a_file(cli):
    cli(f"run {PLAIN} --rounds 30 --out clean")
    arrays = load_file("clean/final.safetensors")
    np.savez("weights.npz", **arrays)
    for index, source in enumerate(["clean", "clean/final.safetensors", "weights.npz"]):
        cli(f"run {PLAIN} --rounds 1 --lr 1e-30 --seed 3 --init-from {source} --out {index}")
        assert_array_equal(kernel(str(index)), kernel("clean"))
    assert "already finished" in cli("run 0/config.json --out 0").out
    np.savez("weights.npz", **{name: 2 * array for name, array in arrays.items()})
    assert "holds another run" in cli("run 2/config.json --out 2", status=1).err


def test_a_start_that_does_not_fit_is_refused(cli):
    save_file({"params/Dense_0/kernel": np.ones((3, 3), np.float32)}, "small.safetensors")
    Path("empty").mkdir()
    for source, message in (
        ("small.safetensors", "Dense_0"),
        ("empty", "not a run's folder"),
        ("gone.npz", "there is no file"),
    ):
        assert message in cli(f"run {PLAIN} --init-from {source} --out run", status=1).err
    assert not Path("run").exists()


def test_the_attacks_of_a_sweep_start_from_one_clean_model(cli):
    Path("grid.toml").write_text(
        'byzantine = 1\n[grid]\nattack = ["ipm:epsilon=1", "ipm:epsilon=2"]\nrule = ["mean", "median"]'
    )
    command = f"sweep grid.toml {PLAIN} --pretrain-rounds 30 --rounds 2 --keep-models --out sweep"
    assert cli(command).out.count("Training the clean model") == 1
    (shared,) = Path("sweep/pretrained").iterdir()
    cli(f"run {PLAIN} --rounds 30 --out clean")
    assert_array_equal(kernel(shared), kernel("clean"))
    cli(f"run {PLAIN} --byzantine 1 --attack ipm:epsilon=1 --rounds 2 --init-from clean --out alone")
    rows = load_results("sweep")
    (same,) = (row for row in rows if row["attack"].startswith("ipm:epsilon=1") and row["rule"] == "mean")
    assert len(rows) == 4
    assert_allclose(kernel(f"sweep/runs/{same['run_id']}"), kernel("alone"), atol=1e-6)
    before = contents("sweep/pretrained")
    assert "Training the clean" not in cli(f"{command} --attack ipm:epsilon=3 --rule mean").out
    assert contents("sweep/pretrained") == before


def test_a_sweep_keeps_models_only_on_request(cli):
    Path("grid.toml").write_text("[grid]\nseed = [0]")
    cli(f"sweep grid.toml {SMALL} --rounds 2 --out sweep")
    with pytest.raises(UserError, match="--keep-models"):
        load_model(next(Path("sweep/runs").iterdir()))
    assert (
        "finished without --keep-models"
        in cli(f"sweep grid.toml {SMALL} --rounds 2 --out sweep --keep-models").out
    )


def test_a_run_without_model_files_is_loaded_from_its_checkpoint(cli):
    cli("run --model resnet --clients 2 --batch-size 4 --rounds 2 --validation-fraction 0 --out run")
    expected = load_model("run")
    with pytest.raises(UserError, match="no validation data"):
        load_model("run", best=True)
    Path("run/final.safetensors").unlink()
    found = load_model("run")
    jax.tree.map(
        assert_array_equal, (found.params, found.model_state), (expected.params, expected.model_state)
    )
    images = load_digits().images[:20]
    assert_array_equal(found.predict(images), expected.predict(images))


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
def test_weight_decay_adds_the_parameters_to_the_gradient(cli, algorithm):
    flags = f"run {PLAIN} --rounds 1 --algorithm {algorithm}"
    cli(f"{flags} --lr 1e-30 --out start")
    cli(f"{flags} --out plain")
    cli(f"{flags} --weight-decay 0.5 --out decayed")
    assert_allclose(kernel("plain") - kernel("decayed"), 0.1 * 0.5 * kernel("start"), atol=1e-6)


def test_fedprox_and_clipping_shorten_the_local_steps(cli):
    flags = "run --model logistic --clients 1 --rounds 1"
    cli(f"{flags} --lr 1e-30 --algorithm fedavg --local-steps 2 --out start")
    cli(f"{flags} --local-steps 2 --algorithm fedprox:mu=0 --out plain")
    cli(f"{flags} --local-steps 2 --algorithm fedprox:mu=10 --out drawn")
    cli(f"{flags} --local-steps 2 --clip-gradient 0.01 --out clipped")
    plain, drawn, clipped = (
        np.linalg.norm(kernel(run) - kernel("start")) for run in ("plain", "drawn", "clipped")
    )
    # With mu lr = 1, the second step undoes the first.
    assert 0.4 * plain < drawn < 0.8 * plain
    assert 0.001 < clipped <= 0.002


def test_scaffold_in_epochs_with_augmentation_goes_on_to_the_same_numbers(cli):
    flags = (
        "run --model logistic --clients 10 --clients-per-round 5 --split labels:k=2 --algorithm scaffold "
        "--local-epochs 1 --augment crop:padding=1 --lr 0.05 --eval-every 20"
    )
    cli(f"{flags} --rounds 40 --out whole")
    cli(f"{flags} --rounds 20 --out parts")
    cli(f"{flags} --rounds 40 --out parts")
    assert table("parts/metrics.csv") == table("whole/metrics.csv")
    assert column("whole/metrics.csv", "test_accuracy")[-1] > 0.6


def test_the_natural_split_finds_the_number_of_clients(cli):
    x, y = load_digits(return_X_y=True)
    np.savez(
        "writers.npz",
        x_train=x[:300],
        y_train=y[:300],
        x_test=x[300:400],
        y_test=y[300:400],
        client_ids=np.minimum(np.arange(300), 6),
    )
    assert (
        "7 clients"
        in cli(
            "run --dataset writers.npz --model logistic --split natural --rule fltrust --rounds 1 --out run"
        ).out
    )
    assert "already finished" in cli("run run/config.json --out run").out
