"""Running the real command."""

import subprocess
import sys

HALFBYTE = (sys.executable, "-m", "halfbyte")
QUICK = ("--device", "cpu", "-t", "1", "-c", "2048")


def halfbyte(*arguments, stdin=b"", status=0):
    done = subprocess.run([*HALFBYTE, *map(str, arguments)], input=stdin, capture_output=True)
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status and "Traceback" not in err, err
    return out, err
