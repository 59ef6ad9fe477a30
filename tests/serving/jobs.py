"""Engines and ranks need processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path


class Job:
    """A script of this folder in a process of its own. Its last argument names a file for a JSON result."""

    def __init__(self, script, result, *arguments, **variables):
        folder = Path(__file__).parent
        path = os.pathsep.join(filter(None, [str(folder), str(folder.parent), os.environ.get("PYTHONPATH")]))
        self.result, self.output = result, result.with_suffix(".log")
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, folder / script, *map(str, arguments), result],
                env=os.environ | {"PYTHONPATH": path} | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def wait(self, seconds=500):
        """(result, all that it printed)"""
        assert self.process.wait(seconds) == 0, self.output.read_text()[-5000:]
        return json.loads(self.result.read_text()), self.output.read_text()
