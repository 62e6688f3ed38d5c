"""Who may call llm.serve: hosts, the origins of web pages, and keys."""

import contextlib
import http.client
import json
import os
import signal
from urllib.parse import urlsplit

import openai
import pytest
from server_support import LONG, SHORT, answer, connect, has_ended, refusal, send, wait_for_requests
from serving import serving

pytestmark = pytest.mark.slow

APP = "app://notes.example"


@pytest.fixture
def server(tool_pte):
    with serving(tool_pte, "--allow-host", "Laptop") as started:
        yield started


def test_no_web_page_may_call_it(server):
    for host in ("localhost:1", "LAPTOP", "[::1]:1", "192.0.2.1"):
        assert answer(send(server, route="/v1/models", Host=host))[0] == 200
    for host in ("page.example", "localhost.example:1", "127.0.0.1.example", "a{b.example", ""):
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert refusal(send(server, SHORT, **headers)) == (403, "host_not_allowed")
    for origin in ("http://page.example", "http://127.0.0.1:1", "null"):
        assert refusal(send(server, SHORT, Origin=origin)) == (403, "origin_not_allowed")
    assert refusal(send(server, route="/health", **{"Sec-Fetch-Site": "cross-site"}))[0] == 403
    assert answer(send(server, SHORT, Origin=server.url.removesuffix("/v1")))[0] == 200


def test_a_link_on_another_site_opens_only_the_chat_page(server):
    followed = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    with contextlib.closing(send(server, route="/", **followed)) as connection:
        response = connection.getresponse()
        assert response.status == 200 and len(response.read()) < 10_000
        assert "frame-ancestors 'none'" in response.getheader("Content-Security-Policy")
    assert refusal(send(server, route="/v1/models", **followed)) == (403, "origin_not_allowed")


def check_cors(server):
    def ask(method, route, origin=APP, body=None, **headers):
        headers |= {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as link:
            link.request(method, route, body, headers)
            response = link.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    route, key = "/v1/chat/completions", {"Authorization": "Bearer secret"}
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-os",
    }
    assert ask("OPTIONS", route, **preflight) == (200, APP)
    assert ask("OPTIONS", route, "app://other.example", **preflight) == (403, None)
    assert ask("POST", route, body=json.dumps(SHORT), **key) == (200, APP)
    assert ask("POST", route, "app://other.example", json.dumps(SHORT), **key) == (403, None)
    assert ask("POST", "/tokenize", body='{"prompt": ""}') == (401, APP)
    assert ask("GET", "/v1/moderations", **key) == (404, APP)


def test_a_key_from_the_environment_a_named_origin_and_ctrl_c(tool_pte):
    environment = os.environ | {"LLM_API_KEY": "secret"}
    with serving(tool_pte, "--allow-origin", f"{APP}/", env=environment) as server:
        check_cors(server)
        with pytest.raises(openai.AuthenticationError):
            connect(server, "secre").models.list()
        for headers in ({}, {"Authorization": "Basic secret"}, {"Authorization": "Bearer é"}):
            assert refusal(send(server, SHORT, **headers)) == (401, "invalid_api_key")

        (runner,) = server.process.children()
        stream = connect(server, "secret").chat.completions.create(**LONG, stream=True)
        runner.suspend()
        waiting = send(server, SHORT, Authorization="Bearer secret")
        wait_for_requests(server, 2)
        server.process.send_signal(signal.SIGINT)
        assert refusal(waiting)[0] == 503
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait() == 130 and has_ended(runner)
        assert "Traceback" not in server.log.read_text()
