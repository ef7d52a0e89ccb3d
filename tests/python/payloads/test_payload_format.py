"""Stored payloads of version 1 keep decoding, and the same tensor keeps giving their bytes."""

from pathlib import Path

import pytest
import torch
from wire_format import CHUNK, FORMS, VALUES, parse

import gradd

FIXTURES = Path(__file__).with_name("version-1")
OPTIONS = {
    "lossless": {},
    "threshold": {"codec": "threshold", "threshold": 7.5, "values": "fp16", "packed": False},
    "block": {"codec": "block", "threshold": 30, "block_size": 48, "values": "int8"},
    "topk": {"codec": "topk", "k": 64, "values": "2bit"},
    "bf16": {"codec": "bf16"},
    "int8": {"codec": "int8"},
}


def tensor_for(name):
    """Eighths, from no generator that could change. Each chunk calls for another form of index."""
    i = torch.arange(CHUNK)
    masks = [i < 0, i == 7, i % 97 == 3, i % 1000 < 30, i % 3 == 0, i[:100] >= 0]
    mask = torch.cat(masks[-1:] if name in ("bf16", "int8") else masks)
    place = torch.arange(len(mask))
    return torch.where(mask, (place * place % 127 - 63.5) / 8, 0)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_stored_payload_is_read_and_written_as_it_was(name):
    stored, tensor = (FIXTURES / f"{name}.bin").read_bytes(), tensor_for(name)
    assert torch.equal(gradd.decode(stored), torch.from_numpy(parse(stored).sent))
    assert name != "lossless" or torch.equal(gradd.decode(stored), tensor)
    assert bytes(gradd.encode(tensor, **OPTIONS[name])) == stored


def test_the_stored_payloads_have_every_form_and_type():
    parsed = [parse(path.read_bytes()) for path in FIXTURES.iterdir()]
    assert {form for one in parsed for form in one.forms} == set(FORMS)
    assert {one.values for one in parsed} == set(VALUES)
