"""Resume under torch.compile. The CUDA cases are in tests/gpu."""

import pytest

from support import assert_same


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [["precision=fp16"], ["precision=bf16", "strategy=fsdp", "memory.blocks=blocks.*"]], ids=str
)
def test_a_paused_run_ends_with_the_same_bits(project, words):
    words = [*words, "compile=true", "data={size:24,val:0}"]
    project.ranks(2, "unbroken", *words)
    for code in (143, 0):
        project.ranks(2, "broken", *words, "hooks.trouble.at={step5:TERM}", code=code)
    assert_same(project / "broken", project / "unbroken")
