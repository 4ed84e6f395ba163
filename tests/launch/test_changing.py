def test_a_dry_run_shows_the_diff_and_the_rates_beside_its_script(project):
    project.train(
        "run", "duration=4", "lr=0.01", "scheduler=linear", "scheduler.warmup=0", "scheduler.floor=0"
    )
    for fork in ([], ["--fork", "branch"]):
        result = project.onward(
            "resume", "run", *fork, "duration=8", "launcher=slurm", "launcher.dry_run=true"
        )
        assert "+ duration: 8" in result.err
        assert "was 0.0025 before the change, at update 4, and is 0.005 after it" in result.err
        assert result.out.startswith("#!") and "The rate" not in result.out
