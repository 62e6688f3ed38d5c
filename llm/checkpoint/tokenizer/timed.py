"""The class of every checkpoint's tokenizer. Importing this imports transformers."""

import atexit
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

from transformers import PreTrainedTokenizerFast

from llm.checkpoint.tokenizer import template_worker
from llm.errors import UserError

# In seconds of CPU time. Real templates take under a millisecond for a chat, and export renders
# thousands, so the limit on one chat is not enough.
_LIMIT, _AVERAGE = 5.0, 0.02
_FIX = "give the checkpoint its base model's template"
_ONE_AT_A_TIME = threading.Lock()


class TimedTokenizer(PreTrainedTokenizerFast):
    """Renders its chat template in a process of its own, whose time is limited."""

    _seconds_left = _LIMIT

    def apply_chat_template(  # type: ignore[override]
        self, conversation: Any, tools: Any = None, chat_template: str | None = None, **options: Any
    ) -> Any:
        """Of one conversation."""
        source = self.get_chat_template(chat_template, tools)
        given = {"conversations": [conversation], "tools": tools, "chat_template": source}
        with _ONE_AT_A_TIME:
            allowed, self._seconds_left = self._seconds_left, _AVERAGE  # all is spent if it fails
            text, taken = _render(allowed, self.special_tokens_map | options | given)
            self._seconds_left = min(_LIMIT, max(allowed - taken, 0) + _AVERAGE)
        if isinstance(text, Exception):
            raise text
        # transformers does the rest, such as tokenizing.
        return super().apply_chat_template(
            conversation, chat_template="{{ rendered }}", rendered=text, **options
        )


@functools.cache
def _worker(parent: int) -> Any:
    """One for each process, forked ones too. It has a session of its own, away from Ctrl-C."""
    command = [sys.executable, "-P", template_worker.__file__]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    atexit.register(worker.kill)
    return worker


def _render(seconds: float, arguments: dict[str, Any]) -> tuple[str | Exception, float]:
    worker = _worker(os.getpid())
    try:
        worker.stdin.write(pickle.dumps((seconds, arguments)))
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except BaseException as error:  # after Ctrl-C too, or the next chat would get this one's text
        _worker.cache_clear()
        worker.kill()
        worker.communicate()
        if worker.returncode == -signal.SIGPROF:
            raise UserError(
                f"the chat template runs too long: the limit is {_LIMIT:g} seconds for one chat, "
                f"and {_AVERAGE:g} on average",
                _FIX,
            ) from None
        if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
            cause = "the process that renders the chat template has died, perhaps out of memory"
            raise UserError(cause, _FIX) from None
        raise
