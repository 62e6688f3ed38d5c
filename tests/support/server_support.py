"""Requests to `llm.serve`, through the official client or as plain HTTP."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

import openai
import psutil
from devices import wait_until
from tool_support import ASK

# At this temperature all tokens are equally likely, and with this seed none of 200 is the stop id.
LONG = {"model": "m", "messages": ASK, "temperature": 1e9, "seed": 3, "max_tokens": 200}
SHORT = LONG | {"max_tokens": 3}


def connect(server, key="none"):
    return openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def send(server, body=None, route="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", route, body, headers)
    return connection


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


def refusal(connection):
    status, body = answer(connection)
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return status, body["error"]["code"]


def wait_for_requests(server, count):
    wait_until(lambda: answer(send(server, route="/health"))[1].get("requests") == count)


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
