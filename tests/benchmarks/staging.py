"""How long a pipeline takes from one stage's end to the next one's submission."""

import json
import statistics
import subprocess
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
from players import ONWARD

LAUNCHER = '''
import subprocess, time

class Timed:
    """Leaves each job in the background, and notes when it was handed one."""

    def check(self, settings): ...
    def cancel(self, handles): ...
    def state(self, handle, directory): ...

    def submit(self, jobs):
        for job in jobs:
            (job.directory / "submitted").write_text(str(time.time()))
            yield subprocess.Popen(job.command, start_new_session=True).pid
'''


def hand_over(scratch, options):
    print("\nFrom the last line of a stage's program to the submission of the next")
    for count in (5, 50):
        project = Path(scratch, f"stages_{count}")
        for group in ("pipeline", "launcher"):
            (project / "conf" / group).mkdir(parents=True)
        (project / "timed.py").write_text(LAUNCHER)
        (project / "conf/launcher/timed.yaml").write_text("_target_: timed.Timed\n")
        lines = [
            f"s{n}: run touch ${{stage:s{n}}}/ended" + (f" ${{stage:s{n - 1}}}/read" if n else "")
            for n in range(count)
        ]
        (project / "conf/pipeline/chain.yaml").write_text("\n".join(lines))
        command = [*ONWARD, "pipeline", "chain", "launcher=timed", "run.dir=out"]
        subprocess.run(command, cwd=project, check=True, stdout=subprocess.DEVNULL)
        folders = [project / "out" / f"s{n}" for n in range(count)]
        deadline = time.monotonic() + 10 * count
        while not (folders[-1] / "exit_code").exists():
            assert time.monotonic() < deadline, f"The pipeline in {project} is stuck."
            time.sleep(0.2)
        last = json.loads((project / "out/pipeline.json").read_text())["stages"][folders[-1].name]
        with suppress(psutil.NoSuchProcess):  # it may still be writing in the folder
            psutil.Process(int(last["ticket"]["job"])).wait(60)
        gaps = [
            float((following / "submitted").read_text()) - (folder / "ended").stat().st_mtime
            for folder, following in pairwise(folders)
        ]
        print(
            f"  {count} stages: median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s (target: 2 s)"
        )
