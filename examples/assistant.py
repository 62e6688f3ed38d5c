"""An assistant that runs a small house by calling tools.

python -m llm.export granite-4.0-350m
python examples/assistant.py granite-4.0-350m.pte --backend sim --prompt "Is the kitchen warm?"
"""

import argparse
import json
import sys
from typing import Any

import llm

MAX_ROUNDS = 4  # of calls for one message; the reply after those may call nothing

temperatures = {"kitchen": 23, "bedroom": 18}
lights = dict.fromkeys(temperatures, False)


def get_temperature(room: str) -> dict[str, Any]:
    """Reads a room's temperature."""
    return {"room": room, "celsius": temperatures[room]}


def set_light(room: str, on: bool) -> dict[str, Any]:
    """Switches a room's light."""
    lights[room] = on
    return {"room": room, "light": "on" if on else "off"}


def describe(function: Any, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": about}


ROOM = {"type": "string", "enum": list(temperatures)}
FUNCTIONS: dict[str, Any] = {"get_temperature": get_temperature, "set_light": set_light}
TOOLS = [
    describe(get_temperature, room=ROOM),
    describe(set_light, room=ROOM, on={"type": "boolean"}),
]


def show(chunk: dict[str, Any]) -> None:
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)


def answer(session: llm.Session, messages: list[Any], first_choice: str, max_tokens: int) -> None:
    """Adds replies and the results of their calls to `messages`, until a reply calls nothing."""
    for choice in [first_choice, *["auto"] * (MAX_ROUNDS - 1), "none"]:
        reply = session.chat(
            messages, tools=TOOLS, tool_choice=choice, max_tokens=max_tokens, on_chunk=show
        )
        message = reply["choices"][0]["message"]
        messages.append(message)
        if "tool_calls" not in message:
            break
        for call in message["tool_calls"]:
            # The runner holds the name and the arguments to their schemas, so they need no check.
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            result = json.dumps(FUNCTIONS[name](**json.loads(arguments)))
            print(f"[{name} {arguments} -> {result}]")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    print()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a .pte whose chat template has tools")
parser.add_argument("--prompt", action="append", help="by default, each line of standard input")
parser.add_argument("--backend", choices=["htp", "sim"], default="htp")
parser.add_argument("--tool-choice", choices=["auto", "required"], default="auto")
parser.add_argument("--max-tokens", type=int, default=512, help="of each reply")
args = parser.parse_args()

messages: list[Any] = []
with llm.Session(args.model, backend=args.backend) as session:
    for line in args.prompt or sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer(session, messages, args.tool_choice, args.max_tokens)
