"""Whatever a tuning file holds, it loads as it is written or is ignored with a warning."""

import copy
import dataclasses
import json
import random
import warnings

import oracle
import pytest
from targets import TORCH

from moe_kernels.cutlass.gemv import Gemv
from moe_kernels.cutlass.rules import Schedule, Tiling
from moe_kernels.runtime import runner, tuned
from moe_kernels.runtime.tuned import Setting

SETTINGS = {
    1: Setting("cutlass", Schedule(Gemv(8, 1), Gemv(4, 2))),
    4: Setting("torch"),
    16: None,
    64: Setting("cutlass", Schedule(Tiling(64), Tiling(64, combines=True), overlap=True, sweep_width=2)),
}
JUNK = [
    None,
    True,
    False,
    0,
    1,
    -1,
    3,
    2**70,
    1.5,
    float("nan"),
    "",
    "torch",
    "cutlas",
    [],
    [1],
    {},
    {"up": {}},
]
KEYS = ["", "0", "-4", "3", "04", "8", "2" * 30, "tile_n", "backend", "up"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_TUNING", str(file := tmp_path / "tuning.json"))
    monkeypatch.setattr(runner, "_runners", {})
    return file


@pytest.fixture
def case(file):
    case = TORCH.case(shape=(4, 16, 16), backend="auto")
    case.problem = case.layer._runner(case.dtype, 2, 4).problem
    for tokens, setting in SETTINGS.items():
        tuned.save(case.problem, "", tokens, setting)
    return case


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield value, key
        yield from places(inner)


def mutated(content, rng):
    content = copy.deepcopy(content)
    content["version"] = rng.choice([1, 2, 2])
    owner, key = rng.choice(list(places(content)))
    how = rng.choice(["value", "value", "value", "key", "drop", "byte", "cut"])
    if how == "value":
        owner[key] = rng.choice(JUNK)
    elif how == "key":
        owner[rng.choice(KEYS)] = owner.pop(key)
    elif how == "drop":
        del owner[key]
    text = bytearray(json.dumps(content).encode())
    if how == "byte":
        text[rng.randrange(len(text))] = rng.randrange(256)
    return text[: rng.randrange(len(text))] if how == "cut" else text


def assert_as_written(tokens, setting, fields):
    assert tokens > 0 and tokens.bit_count() == 1 and (setting is None) == (fields is None)
    if setting is not None:
        assert setting.backend == fields["backend"] and setting.backend in ("cutlass", "triton", "torch")
        assert (setting.schedule is None) == (fields["schedule"] is None)
    if setting is not None and setting.schedule is not None:
        loaded = dataclasses.asdict(setting.schedule)
        assert setting.backend == "cutlass" and all(
            0 <= n < 2**31 for n in setting.schedule.settings().values()
        )
        for name, value in fields["schedule"].items():
            assert value.items() <= loaded[name].items() if isinstance(value, dict) else value == loaded[name]


def test_fuzz(file, case):
    content, rng, outcomes = json.loads(file.read_text()), random.Random(0), set()
    (key,), (x, logits) = content["problems"], case.inputs(3)
    want = case.expected(x, logits)
    for turn in range(600):
        file.write_bytes(text := mutated(content, rng))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            settings = tuned.load(case.problem)
            if outcome := any("ignores tuning results" in str(warning.message) for warning in seen):
                assert not settings
            else:
                written = json.loads(text)["problems"].get(key, {"tokens": {}})["tokens"]
                assert list(map(str, settings)) == list(written)
                for tokens, setting in settings.items():
                    assert_as_written(tokens, setting, written[str(tokens)])
            outcomes.add(outcome)
            if turn % 10 == 0:
                runner._runners.clear()
                case.layer._forget_runners()
                oracle.assert_close(case.layer(x, logits), want)
                tuned.save(case.problem, "", 2, None)
                assert 2 in tuned.load(case.problem)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [
        *(("4", {"backend": "torch", "schedule": empty}) for empty in ({}, [], 0, "")),
        ("4", {"backend": "torch", "schedule": dataclasses.asdict(SETTINGS[64].schedule)}),
        (
            "4",
            {
                "backend": "cutlass",
                "schedule": dataclasses.asdict(SETTINGS[64].schedule) | {"overlap": 2**70},
            },
        ),
        ("4", {"backend": "cutlas", "schedule": None}),
        ("4", {}),
        ("3", None),
    ],
)
def test_a_damaged_entry_is_ignored(file, case, tokens, fields):
    content = json.loads(file.read_text())
    next(iter(content["problems"].values()))["tokens"] = {tokens: fields}
    file.write_text(json.dumps(content))
    runner._runners.clear()
    case.layer._forget_runners()
    with pytest.warns(UserWarning, match="an entry is damaged"):
        case.check(*case.inputs(3))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(file, case, encoding):
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert tuned.load(case.problem) == SETTINGS


@pytest.mark.parametrize("depth", [600, 100_000])
def test_deep_nesting(file, case, depth):
    file.write_text('{"version": 1, "problems": ' + '{"a": ' * depth + "1" + "}" * (depth + 1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert tuned.load(case.problem) == {}
