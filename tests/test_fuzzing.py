"""The fuzz targets on seeded damage, without atheris."""

import os
import random
import re

import pytest

from fuzz import seeds, targets

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
# What stands in for a number or a word of a text format.
TOKENS = b'-1 0 1e999 NaN 99999999999999999999 2147483648 0.5 null true [] {} [[1]] "" "\\ud800"'


def damaged(data, random):
    at, length = random.randrange(len(data)), random.choice((1, 1, 2, 4, 8, 40))
    match random.randrange(6):
        case 0:
            return data[:at] + data[at + length :]
        case 1:
            return data[:at] + data[random.randrange(len(data)) :][:length] + data[at:]
        case 2:
            return (
                data[:at] + random.choice((b"\0", b"\xff", b"\x7f")) * length + data[at + length :]
            )
        case 3:
            return data[:at] + random.randbytes(1) + data[at + 1 :]
    words = list(re.finditer(rb'"[^"]*"|[0-9]+|\[[^\[\]]*\]', data)) or [re.match(b"", data)]
    word = random.choice(words)
    return data[: word.start()] + random.choice(TOKENS.split()) + data[word.end() :]


@pytest.mark.parametrize("name", targets.TARGETS)
def test_damaged_input_gives_only_our_own_errors(name):
    valid, chance = seeds.of(name), random.Random(0)
    for seed in valid:
        targets.TARGETS[name](seed)  # a seed that is refused would test nothing behind the door
    for _ in range(ROUNDS):
        data = damaged(chance.choice(valid), chance)
        try:
            targets.run(name, data)
        except Exception as error:
            error.add_note(f"fuzz.targets.run({name!r}, {data!r})")
            raise
