"""Sends 500 requests from 16 clients to a server, and cuts a fifth of them off.

    python benchmarks/server_load.py tests/golden/format1.pte [flags of llm.serve]

Each finished reply must equal the one that its request gets alone, from another server. Requests
differ in prompt and seed. They are chats and texts, streamed and whole, greedy and sampled.
"""

import http.client
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from serving import Server, serving

from llm.base import console

WORDS = ["hello", "world", "once", "upon", "a", "time", "water", "story", "number", "people"]
Request = dict[str, Any]


def make_requests(count: int) -> list[Request]:
    rng, requests = random.Random(0), []
    for seed in range(count):
        text = " ".join(rng.choices(WORDS, k=rng.randint(2, 8)))
        prompt = rng.choice([{"prompt": text}, {"messages": [{"role": "user", "content": text}]}])
        settings = {"temperature": rng.choice([0, 1]), "stream": rng.choice([False, True])}
        requests.append({"model": "m", "seed": seed, "max_tokens": 6} | prompt | settings)
    return requests


def ask(client: openai.OpenAI, request: Request) -> str:
    if "prompt" in request:
        reply = client.completions.create(**request)
        return "".join(part.choices[0].text for part in (reply if request["stream"] else [reply]))
    reply = client.chat.completions.create(**request)
    if request["stream"]:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def cut_off(url: str, request: Request) -> None:
    """Leaves a long reply: after its first chunk, or else after a wait of up to a second."""
    route = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", route, json.dumps(request | {"max_tokens": 100}))
    if request["stream"]:
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    else:
        time.sleep(random.Random(request["seed"]).random())
    connection.close()


def connect(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)


def alone(server: Server, requests: list[Request]) -> list[str | None]:
    """None for each request that `together` cuts off."""
    with connect(server) as client:
        return [ask(client, request) if request["seed"] % 5 else None for request in requests]


def together(server: Server, requests: list[Request], clients: int) -> list[str | None]:
    def send(request: Request) -> str | None:
        return ask(client, request) if request["seed"] % 5 else cut_off(server.url, request)

    with connect(server) as client, ThreadPoolExecutor(clients) as pool:
        return list(pool.map(send, requests))


def main(pte: Path, flags: list[str]) -> int:
    requests, found, rows = make_requests(500), [], []
    with serving(pte, *flags) as server:
        expected = alone(server, requests)
    with serving(pte, *flags) as server:
        processes = [server.process, *server.process.children()]
        for start in range(0, len(requests), 100):
            found += together(server, requests[start : start + 100], clients=16)
            rows.append([str(len(found)), *(console.size(p.memory_info().rss) for p in processes)])
        cancelled = server.log.read_text().count("(cancelled)")
    print(console.table(["requests", "server's memory", "runner's"], *rows))
    finished = [(a, b) for a, b in zip(found, expected, strict=True) if b is not None]
    equal = sum(a == b for a, b in finished)
    print(f"{equal} of {len(finished)} replies are equal, and {len(set(finished))} are distinct")
    print(f"{len(found) - len(finished)} were cut off, {cancelled} of them while they ran")
    return equal != len(finished)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
