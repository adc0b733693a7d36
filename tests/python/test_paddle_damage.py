"""A damaged Paddle model gives a result or an error that names the cause.

CHECK_SAMPLES sets how many damaged copies of each file are tried.
"""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import lanewise
from lanewise.paddle import load
from lanewise.paddle._protobuf import parse

FIXTURES = Path(__file__).parents[1] / "paddle" / "fixtures"
MODELS = [*sorted(FIXTURES.glob("json/*.json")), *sorted(FIXTURES.glob("pdmodel/*.pdmodel"))]
SAMPLES = int(os.environ.get("CHECK_SAMPLES", 300 if os.environ.get("CHECK") == "full" else 10))

INTEGERS = [0, 1, 2, 3, 17, -1, -2, -(2**31), 2**31 - 1]
REALS = [0.0, -1.0, 1e38, float("inf"), float("nan")]
ANYTHING = [*INTEGERS, *REALS, 2**40, 2**63, 10**400, None, True, "", "\ud800\0", [], [[]], {}]


def damage_bytes(data, chance):
    data, at = bytearray(data), chance.randrange(len(data))
    # Half of the time, in the header of the first message or parameter.
    at = chance.choice([at, at % 32])
    patch = chance.choice([bytes([data[at] ^ 1 << chance.randrange(8)]), b"\0", b"\xff" * 9])
    data[at : at + chance.choice([0, len(patch), len(patch), len(data)])] = patch
    return bytes(data)


def places_in(tree):
    """Each container of a JSON tree, with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def damage_json(data, chance):
    tree = json.loads(data)
    places = list(places_in(tree))
    links = [place for place in places if place[1] == "%"]
    numbers = [(owner, key) for owner, key in places if type(owner[key]) in (int, float)]
    kinds = [(owner, key) for owner, key in places if key == "#" and "I" in owner]
    group = chance.choice([places, links, numbers, kinds])
    (owner, key), (other, other_key) = chance.sample(group, 2)
    if group is places and chance.random() < 0.3:
        del owner[key]
    elif group in (links, kinds):
        owner[key] = other[other_key]
    else:
        owner[key] = chance.choice(ANYTHING)
    return json.dumps(tree).encode()


def fields_in(message):
    for field, value in message.ListFields():
        yield message, field.name
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from fields_in(item)


def damage_protobuf(data, chance):
    program = parse("Program", data)
    block = program.blocks[0]
    first, second = chance.sample(list(block.operators), 2)
    links = [slot for slot in (*first.inputs, *first.outputs) if slot.variables]
    owner, name = chance.choice(list(fields_in(chance.choice([first, *block.variables[:1]]))))
    old, how = getattr(owner, name), chance.randrange(5)
    if how == 0:
        first.type = second.type
    elif how == 1:
        chance.choice(links).variables[0] = chance.choice(block.variables).name
    elif how == 2:
        variable = chance.choice(block.variables)
        variable.persistable = not variable.persistable and chance.random() < 0.2
        variable.type.dense.tensor.dims.append(chance.choice([1, -1, 2**62]))
    elif type(old) in (int, float):
        setattr(owner, name, chance.choice(INTEGERS if type(old) is int else REALS))
    elif name in ("ints", "longs", "dims"):
        old[chance.randrange(len(old))] = chance.choice(INTEGERS)
    else:
        owner.ClearField(name)
    return program.SerializeToString()


def copy_of(model, folder):
    shutil.copy(model.with_suffix(".pdiparams"), folder)
    return Path(shutil.copy(model, folder))


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
def test_any_damage_gives_a_result_or_a_clear_error(model, tmp_path):
    x = next(iter(np.load(model.with_suffix(".npz")).values()))[:1]
    path, expected = copy_of(model, tmp_path), load(model, threads=1)(x)
    structural = damage_json if model.suffix == ".json" else damage_protobuf
    parameters = path.with_suffix(".pdiparams")
    turns = [*[(path, structural)] * 3, (path, damage_bytes), (parameters, damage_bytes)]
    refused = 0
    for seed in range(SAMPLES):
        file, damage = turns[seed % len(turns)]
        whole = file.read_bytes()
        file.write_bytes(damage(whole, random.Random(f"{model.name} {seed}")))
        try:
            load(path, threads=1)(x)
        except lanewise.Error as error:
            refused += 1
            assert len(str(error)) < 1000 and str(error).isprintable()
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
        file.write_bytes(whole)
    assert refused
    np.testing.assert_equal(load(path, threads=1)(x), expected)


@pytest.mark.parametrize("suffix", ["json", "pdmodel"])
def test_a_cut_or_missing_file_is_named(suffix, tmp_path):
    path = copy_of(FIXTURES / suffix / f"network.{suffix}", tmp_path)
    parameters = path.with_suffix(".pdiparams")
    whole = parameters.read_bytes()
    for data, message in [
        (whole[:-1], "ends within the parameter"),
        (whole[:7], "ends within the parameter"),
        (b"", "ends within the parameter"),
        (whole[:16] + b"\xff\xff\xff\x7f" + whole[20:], "ends within the parameter"),
        (whole + b"\0", "1 bytes follow"),
        (b"\1" + whole[1:], "does not start as a dense tensor"),
    ]:
        parameters.write_bytes(data)
        with pytest.raises(lanewise.Error, match=f"network.pdiparams is damaged.*{message}"):
            load(path)
    parameters.unlink()
    with pytest.raises(lanewise.Error, match="cannot read .*network.pdiparams"):
        load(path)
    # "[" opens a list in JSON and a group in protobuf.
    for data in (path.read_bytes()[:1000], b"", b"[" * 100_000):
        path.write_bytes(data)
        with pytest.raises(lanewise.Error, match=f"{path.name} is damaged"):
            load(path)
    path.unlink()
    with pytest.raises(lanewise.Error, match=f"cannot read .*{path.name}"):
        load(path)
