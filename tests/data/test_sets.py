"""A set of strings has another order in each process, and so has a dict that is filled from one."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import json, pathlib, torch, onward
from collections import Counter
from onward.train import identity
from onward.parallel.ranks import Ranks
from onward.data.fingerprint import Fingerprint
from onward.diagnose.drill_hooks import hash_of

WORDS = {"north", "south", "east", "west", "up", "down"}

class Model(torch.nn.Linear):
    def extra_repr(self):
        return f"labels={WORDS}"

class Tagged(list):
    fingerprint = WORDS

rows = [{word: len(word) * row + ord(word[0]) for word in WORDS} for row in range(4)]
fingerprint = Fingerprint({"train": rows, "val": Tagged(rows)}, Ranks())
saved = pathlib.Path("fingerprint.json")
if saved.exists():
    fingerprint.load_state_dict(json.loads(saved.read_text()))
    rows[2]["up"] += 1
    try:
        Fingerprint({"train": rows}, Ranks()).load_state_dict(json.loads(saved.read_text()))
        raise SystemExit("An edit went unnoticed.")
    except onward.InputError:
        pass
saved.write_text(json.dumps(fingerprint.state_dict()))
state = {
    "seen": WORDS,
    "pairs": {frozenset([word, "centre"]): torch.tensor(len(word)) for word in WORDS},
    "nested": frozenset((word, frozenset(WORDS)) for word in WORDS),
    "counts": Counter(WORDS),
    "means": {word: torch.tensor(ord(word[0])) for word in WORDS},
}
torch.manual_seed(0)
print(list(WORDS))
print(hash_of(state), identity.of_job(Model(1, 1), onward.Data(rows), print, {}, {}))
"""


@pytest.mark.slow
def test_the_drill_the_fingerprint_and_a_scripts_identity_do_not_depend_on_that_order():
    def run(seed):
        variables = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables, text=True).splitlines()

    (order, digests), (other_order, other_digests) = run("1"), run("2")
    assert order != other_order
    assert digests == other_digests
