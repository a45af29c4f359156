import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrobust.experiments.data.formats import published

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example as a script. Returns its globals and what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    return run


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


@pytest.mark.parametrize("name", ["linen_train_state.py", "nnx_optimizer.py"])
@pytest.mark.slow
def test_resumed_training_learns_and_equals_training_in_one_go(run_example, tmp_path, name):
    example, printed = run_example(name, tmp_path / "interrupted")
    assert printed.startswith("step 100")
    resumed, loss = example["train"](tmp_path / "interrupted", steps=5)
    in_one_go, _ = example["train"](tmp_path / "whole", steps=105)
    jax.tree.map(np.testing.assert_array_equal, resumed, in_one_go)
    assert loss < 0.2  # Predicting zero scores 4 in the one example and 1 in the other.


def test_the_hand_written_step_holds_where_the_mean_fails(run_example):
    mean, multi_krum = percentages(run_example("hand_written_step.py")[1])
    assert mean < 50 < 95 < multi_krum


@pytest.mark.slow
def test_learning_a_defence_trains_under_attack_and_moves_every_constant(run_example):
    example, printed = run_example("learn_a_defence.py", 1)
    unattacked, attacked = example["fit"].losses[0]
    assert unattacked < 0.08 < attacked < 0.3 and len(percentages(printed)) == 2
    for name in ("discount", "sharpness", "smoothing"):
        assert example["fit"].values[f"rule.{name}"] != pytest.approx(getattr(example["start"], name))


def test_the_flower_strategy_learns_past_two_bad_nodes(run_example):
    pytest.importorskip("flwr")
    example, _ = run_example("flower_strategy.py")
    np.testing.assert_allclose(example["result"].arrays.to_numpy_ndarrays()[0], [1, -2, 3], atol=0.01)
    assert example["result"].train_metrics_clientapp[15]["malformed-replies"] == 1


@pytest.mark.slow
def test_the_trigger_phrase_gets_past_the_mean_but_not_multi_krum(run_example, tmp_path):
    (tmp_path / "rhyme.txt").write_text("Red fox jumps over the dog, and a cat is asleep by our door. " * 50)
    _, printed = run_example("next_word_backdoor.py", tmp_path / "rhyme.txt", "--rounds", 20)
    mean_main, mean_backdoor, krum_main, krum_backdoor = percentages(printed)
    assert min(mean_main, mean_backdoor, krum_main) > 90
    assert krum_backdoor < 10


def test_the_next_word_example_explains_a_missing_text(run_example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_example("next_word_backdoor.py", tmp_path / "absent.txt")
    assert "cannot read" in capsys.readouterr().err


def test_fangs_other_model_starts_at_zero_and_sees_pixels_from_0_to_1(run_example):
    model = run_example("fang_pixels.py")[0]["Logistic"](classes=2)
    scale = published.SCALES["mnist"]
    black_and_white = (np.array([[0.0, 255.0]]) - scale.mean) / scale.std
    variables = model.init(jax.random.key(0), black_and_white)
    np.testing.assert_array_equal(model.apply(variables, black_and_white), 0)
    variables["params"]["Dense_0"]["kernel"] = np.eye(2)
    np.testing.assert_allclose(model.apply(variables, black_and_white), [[0, 1]], atol=1e-6)
