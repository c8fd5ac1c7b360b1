import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

import tensorgraft as tg

VERSION_1 = Path(__file__).with_name("provenance-v1.json").read_text()


def carried(record, tmp_path):
    source = tg.open(save({"x": np.ones(2)}, {"tensorgraft": record}))
    tg.save(source, tmp_path / "out")
    return list(tg.info(tg.open(tmp_path / "out")).provenance)


def test_a_version_1_record_is_read_whole_and_appended_to(tmp_path):
    *earlier, last = carried(VERSION_1, tmp_path)
    assert earlier == json.loads(VERSION_1)["edits"]
    assert last["sources"][0]["name"] == "<bytes>"


def test_a_record_from_a_later_version_is_carried_along(tmp_path):
    assert carried('{"version": 99}', tmp_path)[0] == {"unread": '{"version": 99}'}
