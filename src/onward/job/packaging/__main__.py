"""The process that `tracking.PACKAGER` starts. It imports torch once, and forks for each line of its input."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from onward.backend import load_torch
from onward.run.directory import Run

_MOST_SECONDS = 600


def _answer(run: str, checkpoint: str, out: str) -> dict[str, Any]:
    """In a child, since the user's code is imported, and may hang or crash."""
    from onward.job.packaging.folder import own_source, write

    own_source()  # once for all the children
    with tempfile.TemporaryFile("w+") as result:
        if not (child := os.fork()):
            signal.alarm(_MOST_SECONDS)
            os.dup2(2, 1)
            try:
                answer = write(Run(run), Path(checkpoint), Path(out))
            except BaseException as error:
                answer = {"error": f"{type(error).__name__}: {error}".removeprefix("InputError: ")}
            json.dump(answer, result)
            result.flush()
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        return dict(json.load(result)) if code == 0 else {"error": f"Building it ended with the code {code}."}


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path.append(sys.path.pop(0))  # Onward's home must not hide a user's module
    load_torch(optimizers=False)
    for line in sys.stdin:
        print(json.dumps(_answer(*json.loads(line))), flush=True)
    os._exit(0)
