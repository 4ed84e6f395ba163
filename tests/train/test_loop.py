from onward.train import starting
from support.training import fit


def test_the_loop_holds_at_most_ten_objects(monkeypatch):
    loops = []

    def start(*arguments, start=starting.start):
        loops.append(start(*arguments))
        return loops[0]

    monkeypatch.setattr(starting, "start", start)
    fit("run", duration=2)
    assert 0 < len(vars(loops[0])) <= 10
