import pytest

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.settings.config import make_config
from jaxrobust.experiments.settings.grid import expand_grid, parse_shard


def test_a_grid_is_the_product_of_its_axes_over_the_other_settings():
    cells = expand_grid({"lr": 1, "seed": 9, "grid": {"Seed": [0, 1], "rule": "median"}}, {})
    assert cells == [
        (f"seed={seed} rule=median", {"lr": 1, "seed": seed, "rule": "median"}) for seed in (0, 1)
    ]


def test_several_grids_add_up_and_a_flag_fixes_an_axis():
    cells = expand_grid({"grid": [{"seed": [0, 1], "lr": [1, 2]}, {"rounds": [5]}]}, {"lr": "3"})
    assert [cell.settings for cell in cells] == [
        {"seed": 0, "lr": "3"},
        {"seed": 1, "lr": "3"},
        {"rounds": 5, "lr": "3"},
    ]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"seeds": [0]}, "did you mean 'seed'"),
        ({"seed": []}, "empty"),
        ({"seed": "4-0"}, "must rise"),
        ({"seed": "0-4000000000"}, "at most 10,000"),
        ({"batch-size": [1], "batch_size": [2]}, "twice"),
        ([1, 2], "must be a table"),
        ({key: list(range(1000)) for key in ("seed", "rounds", "clients", "lr")}, "limit is 10,000"),
    ],
)
def test_wrong_grids_are_refused(grid, message):
    with pytest.raises(UserError, match=message):
        expand_grid({"grid": grid}, {})


def test_shards_cover_every_run_once():
    runs = list(range(10))
    assert sorted(run for i in range(3) for run in runs[parse_shard(f"{i}/3")]) == runs


@pytest.mark.parametrize("text", ["3/3", "1", "-1/2", "0/0", "a/b"])
def test_wrong_shards_are_refused(text):
    with pytest.raises(UserError, match="from 0 to n - 1"):
        parse_shard(text)


def test_a_range_of_whole_numbers_is_spelt_out_and_other_text_is_not():
    grid = {"seed": ["0-2", 7], "tolerate": "1-2", "attack_rounds": "10-20"}
    cells = expand_grid({"grid": grid}, {})
    assert [tuple(cell.settings.values()) for cell in cells] == [
        (seed, f, "10-20") for seed in (0, 1, 2, 7) for f in (1, 2)
    ]


@pytest.mark.parametrize("text", ["0-4", "00-4", "0..4", "0:4", "0,1,2", "range(5)"])
@pytest.mark.parametrize("setting", ["seed", "tolerate", "lr"])
def test_several_numbers_are_never_read_as_one(setting, text):
    with pytest.raises(UserError, match=r"like \[0, 1, 2\]"):
        make_config({setting: text})
