"""One server with a model and its adapters, an embedder and a reranker."""

import shutil

import numpy as np
import openai
import pytest
from command_support import llm as command
from devices import sshd
from langchain_openai import OpenAIEmbeddings
from server_support import answer, connect, refusal, send
from serving import serving
from tiny import tiny_text

import llm
from llm.info import info

pytestmark = pytest.mark.slow

TEXTS = tiny_text(3)
CHAT = {"messages": [{"role": "user", "content": "hello"}], "temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def server(adapters_pte, embedder_pte, reranker_pte, tmp_path_factory):
    """The reranker's model has the name of the first, so both go by their files' names."""
    ranker = shutil.copy(reranker_pte, tmp_path_factory.mktemp("files") / "ranker.pte")
    assert info(ranker)["model"] == info(adapters_pte)["model"]
    with serving(embedder_pte, adapters_pte, ranker, "--system", "be good") as started:
        yield started


def test_all_models_and_adapters_are_listed(server):
    cards = {card.id: card for card in connect(server).models.list()}
    assert list(cards) == ["embedder", "x", "wide", "narrow", "ranker"]
    assert (cards["wide"].parent, cards["ranker"].task) == ("x", "rerank")
    assert connect(server).models.retrieve("embedder").max_model_len == 128
    assert refusal(send(server, route="/v1/models/other")) == (404, "model_not_found")
    assert answer(send(server, route="/health"))[1]["status"] == "ok"


def test_the_model_chooses_the_adapter(server, adapters_pte):
    for name, adapter in (("x", None), ("wide", "wide"), ("narrow", "narrow")):
        with llm.Session(adapters_pte, adapter=adapter, system="be good") as session:
            expected = session.chat(**CHAT)["runner"]["output_ids"]
        done = connect(server).chat.completions.create(model=name, **CHAT)
        assert done.runner["output_ids"] == expected
    with pytest.raises(openai.BadRequestError, match="use wide, narrow, or"):
        connect(server).chat.completions.create(model="wid", **CHAT)
    with pytest.raises(openai.BadRequestError, match="was exported to embed"):
        connect(server).chat.completions.create(model="embedder", **CHAT)


def test_a_reply_names_its_model_as_the_list_does(server):
    client, ask = connect(server), {"model": "x", "input": "hello", "max_output_tokens": 16}
    assert answer(send(server, CHAT))[1]["model"] == "x"
    chunks = client.chat.completions.create(model="x", stream=True, **CHAT)
    assert {chunk.model for chunk in chunks} == {"x"}
    events = client.responses.create(stream=True, **ask)
    assert {event.response.model for event in events if hasattr(event, "response")} == {"x"}
    ranked = answer(send(server, {"query": "hello", "documents": TEXTS}, route="/v1/rerank"))
    assert ranked[1]["model"] == "ranker"


def test_the_official_client_and_langchain_get_the_vectors(server, embedder_pte):
    with llm.Session(embedder_pte) as session:
        expected = session.embed(TEXTS)
    done = connect(server).embeddings.create(model="text-embedding-3-small", input=TEXTS)
    assert np.array_equal([item.embedding for item in done.data], expected)
    assert done.usage.total_tokens > 36
    chain = OpenAIEmbeddings(base_url=server.url, api_key="none", check_embedding_ctx_length=False)
    assert np.array(chain.embed_documents(TEXTS)) == pytest.approx(expected, abs=1e-3)
    too_long = send(server, {"input": "a " * 200}, "/v1/embeddings")
    assert refusal(too_long) == (400, "context_length_exceeded")


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(server, reranker_pte, route):
    with llm.Session(reranker_pte) as session:
        expected = session.rerank("a", TEXTS[:2])
    status, body = answer(send(server, {"query": "a", "documents": TEXTS[:2]}, route))
    assert (status, body["results"]) == (200, expected)


def test_a_board_serves_several_files(embedder_pte, tiny_pte, tmp_path, monkeypatch):
    with llm.Session(embedder_pte) as embedder, llm.Session(tiny_pte()) as model:
        vectors, ids = embedder.embed(TEXTS), model.chat(**CHAT)["runner"]["output_ids"]
    with (
        sshd(tmp_path, monkeypatch) as url,
        serving(tiny_pte(), embedder_pte, "--device", url) as server,
    ):
        done = connect(server).embeddings.create(model="embedder", input=TEXTS)
        assert np.array_equal([item.embedding for item in done.data], vectors)
        assert answer(send(server, CHAT))[1]["runner"]["output_ids"] == ids


def test_of_two_that_write_text_a_request_names_one(tiny_pte):
    first, second = tiny_pte(), tiny_pte("qwen3")
    with serving(first, second) as server:
        for model, pte in ((info(second)["model"], second), (None, first)):
            with llm.Session(pte) as session:
                expected = session.chat(**CHAT)["runner"]["output_ids"]
            assert (
                answer(send(server, CHAT | {"model": model}))[1]["runner"]["output_ids"] == expected
            )
        assert refusal(send(server, CHAT | {"model": "gpt-4o"})) == (404, "model_not_found")
        assert refusal(send(server, {"input": "a"}, "/v1/embeddings")) == (400, None)
    assert "would be named" in command("serve", first, first, "--port", 0, status=1).stderr
