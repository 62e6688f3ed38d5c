"""Stands in for `qnn_llama_runner --request -`: it thinks and then says the last message.

"endless" goes on until a cancel, and "refuse" is refused. Each line is added to the named file.
"""

import json
import select
import sys


def say(line):
    print(json.dumps(line), flush=True)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def answer(message):
    if message == "refuse":
        return say({"error": {"type": "invalid_request_error", "message": "<b>no</b>", "code": ""}})
    if message == "endless":
        while not select.select([sys.stdin], [], [], 0.05)[0]:
            say(chunk(content="on and "))
    else:
        for key in ("reasoning_content", "content"):
            for letter in message:
                say(chunk(**{key: letter}))
    say(chunk("stop") | {"timings": {"predicted_n": 7, "predicted_per_second": 12.34}})
    say({"runner": {}})


for line in sys.stdin:
    with open(sys.argv[1], "a") as log:
        log.write(line)
    if line.startswith("{"):
        request = json.loads(line)
        if "messages" in request:
            answer(request["messages"][-1]["content"])
        else:
            say({"runner": {}, "max_model_len": 128})
