import functools

import numpy
import pytest
import torch
from torch import nn

from opquant import QuantizationError
from opquant.cli.tensors import read_batches

VALUES = numpy.arange(12).reshape(4, 3)


@functools.cache
def taking(dtype):
    return torch.export.export(nn.Flatten(), (torch.zeros(4, 3, dtype=dtype),)).module()


def read(tmp_path, dtype, **arrays):
    numpy.savez(tmp_path / "data.npz", **arrays)
    (batch,) = read_batches(tmp_path / "data.npz", taking(dtype))
    return batch.args[0]


@pytest.mark.parametrize(
    ("stored", "taken"),
    [
        *((each, torch.float32) for each in ("float64", "float16", ">f8", "int64")),
        *((each, torch.int64) for each in ("int8", "uint16", "int32", "uint32", "uint64", "float64")),
        ("int64", torch.uint8),
    ],
)
def test_a_type_that_means_the_same_is_converted(tmp_path, stored, taken):
    found = read(tmp_path, taken, input=VALUES.astype(stored))
    torch.testing.assert_close(found, torch.tensor(VALUES, dtype=taken), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("values", "taken", "message"),
    [
        (VALUES * 1e300, torch.float32, r"cannot hold its value 1e\+300"),
        (VALUES + 2**24, torch.float32, "cannot hold its value 16777217"),
        (VALUES + 0.5, torch.int64, "cannot hold its value 0.5"),
        (VALUES.astype("int8") - 1, torch.uint8, "cannot hold its value -1"),
        (VALUES.astype("uint64") + 2**63, torch.int64, "cannot hold its value 9223372036854775808"),
        (VALUES.astype("uint8"), torch.float32, "still need scaling"),
        (VALUES.astype("int16"), torch.float32, "still need scaling"),
        (VALUES * 1j, torch.float32, "is complex128"),
    ],
)
def test_a_conversion_that_changes_the_meaning_is_refused(tmp_path, values, taken, message):
    with pytest.raises(QuantizationError, match=message):
        read(tmp_path, taken, input=values)


def test_the_only_array_that_fits_needs_no_name(tmp_path, capsys):
    assert read(tmp_path, torch.int64, x=VALUES, y=numpy.arange(4)).tolist() == VALUES.tolist()
    assert "'x'" in capsys.readouterr().err
    with pytest.raises(QuantizationError, match=r"no tensor 'input'.*'train', 'test'"):
        read(tmp_path, torch.int64, train=VALUES, test=VALUES)


def test_npy(tmp_path):
    numpy.save(path := tmp_path / "data.npy", VALUES / 4)
    assert read_batches(path, taking(torch.float32))[0].args[0].tolist() == (VALUES / 4).tolist()
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(QuantizationError, match="not a whole"):
        read_batches(path, taking(torch.float32))
