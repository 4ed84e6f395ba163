"""`onward predict`."""

import os
from argparse import Namespace

from onward.job import execution
from onward.launch import predicting


def run(arguments: Namespace) -> int:
    request = predicting.Request(
        typed_in=os.getcwd(),
        run=arguments.run,
        out=arguments.out,
        split=arguments.split or "",
        checkpoint=arguments.checkpoint or "",
        code=arguments.code,
        overrides=arguments.overrides,
    )
    return execution.finish_process(predicting.predict(request))
