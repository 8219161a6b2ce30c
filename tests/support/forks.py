"""Runs scripts, each in a fresh process that is forked from one with NumPy and ONNX imported.

Importing those takes longer than most examples do. Pumice itself is imported anew in each process.
"""

import json
import os
import runpy
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def script_runner():
    """Gives `run(script, **variables)`, which is like `python script` in the script's folder."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes) as parent:

        def run(script, **variables):
            print(json.dumps([str(script), variables]), file=parent.stdin, flush=True)
            status = int(parent.stdout.readline())
            printed = (script.with_suffix(x).read_text("utf-8") for x in (".out", ".err"))
            return subprocess.CompletedProcess(script, status, *printed)

        yield run


def _become(script, variables):
    stem, folder = script.removesuffix(".py"), os.path.dirname(script)
    for number, path in enumerate((os.devnull, f"{stem}.out", f"{stem}.err")):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    os.environ.update(variables)
    os.chdir(folder)
    sys.path.insert(0, folder)
    runpy.run_path(script, run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    import ml_dtypes  # noqa: F401
    import onnx  # noqa: F401

    for request in sys.stdin:
        if not (child := os.fork()):
            _become(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
