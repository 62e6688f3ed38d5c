"""Runs a command as a user does."""

import subprocess
import sys


def llm(command, *arguments, status=0, python=()):
    line = [sys.executable, *python, "-m", f"llm.{command}", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done
