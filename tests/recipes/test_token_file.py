import pickle

import numpy as np
import pytest

from onward import InputError
from onward.recipes.token_file import token_file


@pytest.mark.parametrize(("dtype", "first"), [("uint16", 60_000), ("uint32", 100_000)])
def test_windows_are_the_file_s_ids(tmp_path, dtype, first):
    np.arange(first, first + 1000, dtype=dtype).tofile(tmp_path / "a.bin")
    data = token_file(tmp_path / "a.bin", dtype, context=4, val_fraction=0.1)
    assert data.info == {"vocab_size": first + 1000, "context": 4}
    assert [(part - first).tolist() for part in data.train[2]] == [[8, 9, 10, 11], [9, 10, 11, 12]]
    assert (data.val[0][0] - first).tolist() == [900, 901, 902, 903]


def test_a_file_larger_than_memory_is_never_read_whole(tmp_path):
    file = tmp_path / "sparse.bin"
    with file.open("wb") as stream:
        stream.truncate(1 << 38)
    with pytest.raises(InputError, match=r"Set data\.vocab_size"):
        token_file(file)
    before = token_file(file, vocab_size=10).train.fingerprint
    with file.open("r+b") as stream:
        stream.write(np.array([1, 2, 3], "<u2").tobytes())
    train = token_file(file, vocab_size=10).train
    assert train.fingerprint != before
    assert len(train) > 500e6
    assert len(sent := pickle.dumps(train)) < 2000
    assert pickle.loads(sent)[0][1][:3].tolist() == [2, 3, 0]
    file.unlink()


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (np.arange(999, dtype="u1"), {}, "999 bytes"),
        (np.arange(0, dtype="u2"), {}, "0 bytes"),
        (np.arange(1000, dtype="u4"), {}, "data.dtype=uint32"),
        (np.arange(1000, dtype="u2"), {"dtype": "uint32"}, "data.dtype=uint16"),
        (np.arange(1000, dtype="u2"), {"dtype": "int8"}, "uint16 or uint32"),
        (np.arange(1000, dtype="u2"), {"vocab_size": 500}, "id 999"),
        (np.arange(100, dtype="u2"), {}, "too short"),
    ],
)
def test_a_file_that_does_not_fit_its_settings_is_refused(tmp_path, ids, options, message):
    ids.tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=message):
        token_file(tmp_path / "a.bin", **options)


def test_a_folder_gives_its_one_token_file_and_never_a_compressed_one(tmp_path):
    (tmp_path / "old.bin.gz").write_bytes(bytes(2000))
    with pytest.raises(InputError, match="no uncompressed file"):
        token_file(tmp_path)
    np.arange(1000, dtype="u2").tofile(tmp_path / "a.bin")
    assert token_file(tmp_path).info["vocab_size"] == 1000
