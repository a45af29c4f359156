from typing import Literal

import pytest

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.settings.parameters import bind, parameters_of
from jaxrobust.experiments.settings.syntax import (
    StageText,
    format_rounds,
    parse_chain,
    parse_rounds,
    parse_stage,
)


def test_a_chain_is_split_into_names_and_arguments():
    assert parse_chain(" clip : radius = 2 ,nnm,krum:f=1:power=1e+0") == [
        StageText("clip", {"radius": "2"}),
        StageText("nnm", {}),
        StageText("krum", {"f": "1", "power": "1e+0"}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no name"),
        ("nnm,", "no name"),
        ("krum:f=1,power=2", "no name"),
        ("clip:2", "key=value"),
        ("clip:radius=", "key=value"),
        ("clip:radius=1:Radius=2", "twice"),
        ("nnm,krum", "only one"),
    ],
)
def test_malformed_stages_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        parse_stage(text)


def example(
    *,
    f: int,
    scale: float = 1,
    limit: "int | None" = 3,
    even: Literal["midpoint", "one_shot"] = "midpoint",
    order: tuple[int, ...] = (),
    loud=False,
    anything=None,
    function=print,
):
    raise AssertionError("only the signature is read")


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("", "f", 7),
        ("", "scale", 1.0),
        (":F=2.0", "f", 2),
        (":scale=-2", "scale", -2.0),
        (":limit=None", "limit", None),
        (":even=One-Shot", "even", "one_shot"),
        (":order=1/0/2", "order", (1, 0, 2)),
        (":loud=True", "loud", True),
        (":anything=3", "anything", 3),
        (":anything=0.5", "anything", 0.5),
        (":anything=word", "anything", "word"),
    ],
)
def test_values_take_the_type_of_their_parameter(text, key, value):
    bound = bind(parse_stage("example" + text), parameters_of(example), f=7)[key]
    assert (bound, type(bound)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a value for f"),
        (":f=1.5", "must be a whole number"),
        (":f=0-4", "must be a whole number"),
        (":f=1:order=1/0-4", "must be whole numbers"),
        (":f=1:scal=2", "did you mean 'scale'"),
        (":f=1:scale=none", "must be a number"),
        (":f=1:even=odd", "midpoint or one_shot"),
        (":f=1:function=exit", "unknown parameter"),
    ],
)
def test_wrong_values_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        bind(parse_stage("example" + text), parameters_of(example))


def test_rounds_are_sorted_merged_and_cut_at_the_last():
    assert format_rounds(parse_rounds("90-, 12-20,5 ,10-11,15,95-500", last=100)) == "5,10-20,90-100"


@pytest.mark.parametrize("text", ["0", "101", "9-3", "-4", "1,,2", "1.5", "soon"])
def test_rounds_that_never_come_are_refused(text):
    with pytest.raises(UserError, match="rounds"):
        parse_rounds(text, last=100)
