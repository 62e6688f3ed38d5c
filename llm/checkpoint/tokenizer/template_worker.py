"""The process that renders chat templates. Requests and answers are pickles on its streams.

A template is a program from anyone. Python cannot stop a thread, but the kernel can end a process,
even in the middle of one long multiplication.
"""

import contextlib
import pickle
import signal
import sys
import time

from transformers.utils.chat_template_utils import render_jinja_template


def _serve() -> None:
    """Answers with the text or the exception, and the CPU seconds taken."""
    while True:
        seconds, arguments = pickle.load(sys.stdin.buffer)
        start = time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF, which ends the process
        result: object
        try:
            result = render_jinja_template(**arguments)[0][0]
        except Exception as error:
            result = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump((result, time.thread_time() - start), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):  # the parent has ended
        _serve()
