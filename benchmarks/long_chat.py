"""Sends a server 300 requests of one growing chat, and a side request after each.

    python benchmarks/long_chat.py x.pte [flags of llm.serve]

Each request holds the whole history, with `truncation: "auto"`. A side request asks for a title, as
chat apps do, and shares nothing with the chat. Fails unless nine tenths of all prompt tokens, those
of the side requests included, come from the cache.
"""

import argparse
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
from serving import Server, serving

PORTS = ["Ayr", "Brest", "Cork", "Dover", "Hull", "Kiel", "Oslo", "Rye"]
CARGOES = ["timber", "grain", "salt", "wool", "coal", "apples", "paper", "glass"]
RULES = "You keep a harbour's log. Answer in a few words. " + " ".join(
    f"Ships from {port} go to berth {berth}, and must report to the pilot before they unload."
    for berth, port in enumerate(PORTS, 1)
)


@dataclass
class Tokens:
    prompt: int = 0
    cached: int = 0

    def add(self, usage: Any) -> None:
        self.prompt += usage.prompt_tokens
        self.cached += usage.prompt_tokens_details.cached_tokens


def ask(client: openai.OpenAI, messages: list[Any], max_tokens: int) -> Any:
    return client.chat.completions.create(
        model="m",
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"truncation": "auto"},
    )


def memory(server: Server) -> int:
    return sum(p.memory_info().rss for p in [server.process, *server.process.children()])


def converse(server: Server, requests: int) -> float:
    """Prints a line for every 25 requests, and returns the cache's share of the prompt tokens."""
    rng, tokens, messages = random.Random(0), Tokens(), [{"role": "system", "content": RULES}]
    cuts = last_size = 0
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        for turn in range(1, requests + 1):
            ship = f"Ship {turn} brings {rng.choice(CARGOES)} from {rng.choice(PORTS)}."
            messages.append({"role": "user", "content": f"{ship} Which berth does it get?"})
            reply = ask(client, messages, max_tokens=6)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            cuts += reply.usage.prompt_tokens < last_size
            last_size = reply.usage.prompt_tokens
            tokens.add(reply.usage)
            tokens.add(ask(client, [{"role": "user", "content": f"A title for: {ship}"}], 2).usage)
            if turn % 25 == 0 or turn == requests:
                print(
                    f"{turn} requests: {tokens.cached:,} of {tokens.prompt:,} prompt tokens "
                    f"cached, {cuts} cuts, {memory(server) / 1e6:,.0f} MB of memory",
                    flush=True,
                )
    return tokens.cached / tokens.prompt


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("pte", type=Path)
    parser.add_argument("--requests", type=int, default=300)
    args, flags = parser.parse_known_args()
    with serving(args.pte, *flags) as server:
        share = converse(server, args.requests)
    print(f"{share:.1%} of the prompt tokens came from the cache")
    return share < 0.9


if __name__ == "__main__":
    sys.exit(main())
