"""A sweep's settings are named as they were typed, and its winner is the same everywhere."""

import json

import onward
from onward.search import ranking

FORKED = {"FORKED_RUNS": "0"}


def groups(project):
    return json.loads(project.onward("status", "sweep", "--groups", "--json").out)


def settings(project):
    return sorted(str(each["settings"]) for each in groups(project))


def test_a_group_is_named_by_its_option_also_once_the_sweep_has_grown(project):
    project.train("sweep", "-m", "optimizer=adamw,sgd", "duration=1", env=FORKED)
    assert settings(project) == ["{'optimizer': 'adamw'}", "{'optimizer': 'sgd'}"]
    project.onward("resume", "sweep", "optimizer.weight_decay=0.5,0", env=FORKED)
    assert settings(project) == [
        str({"optimizer": name, "optimizer.weight_decay": decay})
        for name, decay in [("adamw", 0.01), ("adamw", 0.5), ("adamw", 0), ("sgd", 0.0), ("sgd", 0.5)]
    ]


def test_a_seed_counts_once_it_has_finished_whatever_it_took_to_resume_it(project):
    (project / ".run_0_6_raise").touch()
    (project / ".run_2_6_raise").touch()
    (project / ".run_3_6_raise").touch()
    words = ["-m", "lr=1e-2,1e-5", "seed=0,1", "vars.name=at_${lr}", "hooks.trouble.at.step6=raise"]
    shown = project.train("sweep", *words, env=FORKED, code=1).out
    counts = {each["settings"]["lr"]: (each["runs"], each["unfinished"]) for each in groups(project)}
    assert counts == {1e-2: (1, 1), 1e-5: (2, 0)} and "vars.name" not in shown
    shown = project.onward("resume", "sweep", "launcher.retries=7", env=FORKED).out
    assert [(each["runs"], each["unfinished"]) for each in groups(project)] == [(2, 0), (2, 0)]
    winner = ranking.winner(project / "sweep")
    assert winner.varying["lr"] == min(groups(project), key=lambda each: each["mean"])["settings"]["lr"]
    assert f"Winner: {winner.run.path.name}, the best run of lr=" in shown
    assert onward.Run(project / "sweep").metrics().index[0] == winner.run.path.name
