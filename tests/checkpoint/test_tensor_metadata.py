"""The metadata of a safetensors file."""

import torch
from safetensors import safe_open

from onward.checkpoint import tensor_files


def test_the_same_tensors_and_metadata_give_the_same_bytes(tmp_path):
    metadata = {"tokenizer": '{"é\\n": "\x01\x7f\u2028😀"}', "data_seed": "0"}
    for number in range(12):
        tensor_files.write(tmp_path / f"{number}.safetensors", {"wé": torch.arange(3.0)}, metadata)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    with safe_open(tmp_path / "0.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", **metadata}
        assert file.get_tensor("wé").tolist() == [0, 1, 2]
