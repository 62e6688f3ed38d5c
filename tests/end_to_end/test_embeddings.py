"""Embedders and rerankers, against sentence-transformers and transformers."""

import json
import random
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from adapter_support import write_adapter
from checkpoint_files import edit_json
from command_support import llm as command
from embedder_support import (
    SIZES,
    ideal_scores,
    ideal_vectors,
    modules,
    write_cross_encoder,
    write_embedder,
)
from paths import ROOT
from peft import LoraConfig
from runner_support import read_section, refusal, rewritten, run, turns
from sentence_transformers import SentenceTransformer
from tiny import WORDS, tiny_text
from transformers import AutoModel, AutoTokenizer

import llm
from llm.adapt import adapt
from llm.artifact.container import read_trailer
from llm.errors import UserError
from llm.export import export
from llm.info import info
from llm.pack import pack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LONG = " ".join(tiny_text(7, seed=3))  # of 92 tokens: it takes three chunks, and the longer context
TEXTS = ["hello world", "a", *tiny_text(3), LONG, "the the the the end", "<|endoftext|>", "é😀", ""]


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@pytest.fixture(scope="module")
def embedder(embedder_pte):
    with llm.Session(embedder_pte) as session:
        yield session


@pytest.fixture(scope="module")
def source(embedder_pte):
    return embedder_pte.with_suffix("")


@pytest.mark.parametrize("backend", ["htp", "sim"])
def test_vectors_are_those_of_sentence_transformers(embedder_pte, source, backend):
    with llm.Session(embedder_pte, backend=backend) as session:
        for ours, theirs in (({}, {}), ({"input_type": "query"}, {"prompt_name": "query"})):
            vectors = session.embed(TEXTS, **ours)
            assert cosines(vectors, ideal_vectors(source, TEXTS, **theirs)).min() > 0.999
            assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_the_file_has_no_head_and_no_tree_and_its_check_gives_the_cosine(embedder_pte):
    found, program = info(embedder_pte), read_trailer(embedder_pte)["program"]
    assert found["task"] == "embed" and not program["heads"]
    assert {step["tokens"] for step in program["steps"]} == {32}
    assert found["accuracy"]["passed"] and 0.999 < found["accuracy"]["cosine"] < 1
    assert "passed: cosine 0.999" in command("info", embedder_pte).stdout


def test_packed_texts_give_the_vectors_that_they_give_alone(embedder):
    draw = random.Random(0)
    lengths = [1, 1, 2, 3, 30, 31, 32, 33, 5, 64, 2, 95, 96, 97, 127, *[2] * 20, 60, 4]
    texts = ["".join(draw.choices("0123456789", k=length)) for length in lengths]  # a token each
    for start, some in (("", texts), ("1123", texts[:10]), ("111", ["1", "2"]), ("7" * 40, "12")):
        some = [start + text for text in some]
        alone = np.stack([embedder.embed(text) for text in some])
        assert np.array_equal(embedder.embed(some), alone)
    assert embedder.request({"input": texts[14]})["usage"]["total_tokens"] == 128


def test_short_texts_share_their_steps(embedder):
    def steps(texts, **request):
        return embedder.request({"input": texts, **request})["runner"]["steps"]

    words = WORDS[3:19]  # a token each, and the one that ends a text
    assert steps([f" {word}" for word in words]) == 2 == steps(" the")
    assert steps(words, prompt_name="query") <= 4  # the prompt is read once


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "after", "options"),
    [
        ("mean", [], {"bos": True, "include_prompt": False, "default_prompt_name": "query"}),
        (
            "weightedmean",
            [lambda: modules.Dense(64, 24), modules.Normalize],
            {"max_seq_length": 40},
        ),
        (
            "lasttoken",
            [lambda: modules.Dense(64, 80, False, torch.nn.Identity())],
            {"chat": True, "truncate_dim": 70},
        ),
    ],
)
def test_the_checkpoints_modules_are_followed(tmp_path, pooling, after, options):
    source = write_embedder(tmp_path / "model", pooling, *after, **options)
    pte = export(source, tmp_path / "x.pte", context=128, check=False, **SIZES)
    assert {line["verdict"] for line in turns(pte, "--self-test")} == {"ok"}
    with llm.Session(pte, truncation="auto") as session:
        for prompt in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}):
            ours, ideal = (
                session.embed(TEXTS[:-1], **prompt),
                ideal_vectors(source, TEXTS[:-1], **prompt),
            )
            assert (
                np.linalg.norm(ours - ideal, axis=1) <= 0.05 * np.linalg.norm(ideal, axis=1)
            ).all()


def test_a_plain_decoder_gives_its_last_tokens_state(tiny_pte, tiny_model):
    folder, texts = tiny_model("granite"), TEXTS[:-1]
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        ideal = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0, -1] for t in texts]
    with llm.Session(tiny_pte("granite", task="embed")) as session:
        vectors = session.embed(texts)
        with pytest.raises(UserError, match=r"'input\[1\]' is empty"):
            session.embed(["a", ""])
    assert cosines(vectors, np.stack(ideal)).min() > 0.999
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_dimensions_and_both_encodings(embedder, source):
    ideal = ideal_vectors(source, TEXTS[:3], truncate_dim=10, normalize_embeddings=True)
    for size in (10, 11, 12):  # base64 pads each differently
        floats = embedder.request({"input": TEXTS[:3], "dimensions": size})["data"]
        vectors = embedder.embed(TEXTS[:3], dimensions=size)
        assert np.array([own["embedding"] for own in floats]) == pytest.approx(vectors, abs=1e-5)
    assert embedder.embed(TEXTS[:3], dimensions=10) == pytest.approx(ideal, abs=0.03)


def test_a_text_that_is_too_long_is_an_error_unless_it_may_be_cut(embedder, source):
    with pytest.raises(UserError, match=r"'input\[1\]' is too long: it takes 1\d\d tokens"):
        embedder.embed(["a", LONG * 2])
    ideal = ideal_vectors(source, LONG * 2, processing_kwargs={"text": {"max_length": 128}})
    for request in ({"truncation": "auto"}, {"truncate": True}):
        assert cosines(embedder.embed(LONG * 2, **request), ideal) > 0.999


def test_vectors_cannot_be_streamed(embedder):
    with pytest.raises(UserError, match="leave out stream"):
        embedder.embed("a", stream=True)


def test_a_long_list_is_sent_in_parts(embedder_pte):
    with llm.Session(embedder_pte, backend="sim") as session:
        vectors = session.embed([" the", " of"] * 1030)
        with pytest.raises(UserError, match=r"'input\[2049\]' is not a string"):
            session.embed([" the"] * 2049 + [None])
    assert vectors.shape == (2060, 64) and cosines(vectors[-2:], vectors[:2]).min() > 0.9999


@pytest.mark.parametrize(
    ("request_", "why"),
    [
        ({"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "is an empty list"),
        ({"input": ["a", None]}, r"'input\[1\]' is not a string"),
        ({"input": "a", "dimensions": 65}, "from 1 to 64"),
        ({"input": "a", "encoding_format": "int8"}, "'encoding_format' is 'int8'"),
        ({"input": "a", "prompt_name": "other"}, "use 'document', 'query', or no"),
        ({"query": "a", "documents": ["b"]}, "was exported to embed, and cannot rerank"),
        ({"messages": []}, "was exported to embed, and cannot generate"),
    ],
)
def test_a_bad_request_says_what_is_wrong(embedder, request_, why):
    with pytest.raises(UserError, match=why):
        embedder.request(request_)


def test_the_runner_answers_a_request_and_refuses_a_prompt(embedder, embedder_pte, tiny_pte):
    reply = run(embedder_pte, "--request", "-", stdin='{"input": "hello"}').stdout
    vector = json.loads(reply)["data"][0]["embedding"]
    assert vector == pytest.approx(embedder.embed("hello"), abs=1e-5)
    assert "send it a request with an 'input'" in refusal(embedder_pte, "--prompt", "a")
    with llm.Session(tiny_pte()) as session, pytest.raises(UserError, match="--task embed"):
        session.embed("a")


@pytest.mark.parametrize(
    "changes", [{"size": 65}, {"hidden": 32}, {"prompts": {}}, {"end_ids": [512]}, {"epsilon": 0}]
)
def test_a_damaged_readout_is_refused(embedder_pte, tmp_path, changes):
    readout = read_trailer(embedder_pte)["program"]["readout"] | changes
    path = rewritten(embedder_pte, tmp_path / "x.pte", program={"readout": readout})
    assert "is damaged" in refusal(path, "--self-test")


def test_the_self_test_finds_a_wrong_table(embedder_pte, tmp_path):
    assert [line["verdict"] for line in turns(embedder_pte, "--self-test")] == ["ok"] * 3
    sin = read_section(embedder_pte, "sin")
    broken = rewritten(embedder_pte, tmp_path / "x.pte", {"cos": sin})
    assert [line["verdict"] for line in turns(broken, "--self-test", status=1)][1:] == ["fail"] * 2


@pytest.mark.parametrize("backend", ["htp", "sim"])
def test_scores_are_the_chances_of_yes_against_no(reranker_pte, tiny_model, backend):
    documents = [*tiny_text(4), "a", LONG]
    with llm.Session(reranker_pte, backend=backend) as session:
        for instruction in (None, "find the story"):
            results = session.rerank("who made it", documents, instruction=instruction)
            ideal = ideal_scores(tiny_model("qwen3"), "who made it", documents, instruction)
            scores = [own["relevance_score"] for own in results]
            assert scores == sorted(scores, reverse=True) and np.ptp(ideal) > 0.1
            assert scores == pytest.approx([ideal[own["index"]] for own in results], abs=0.015)


@pytest.mark.slow
def test_a_cross_encoder_is_a_reranker_with_its_own_template_and_answers(tmp_path):
    model, documents = write_cross_encoder(tmp_path / "model"), tiny_text(4)
    ideal = model.predict([("who", text) for text in documents], activation_fn=torch.nn.Sigmoid())
    pte = export(tmp_path / "model", tmp_path / "x.pte", scheme="16a16w", context=256, **SIZES)
    with llm.Session(pte) as session:
        scores = {own["index"]: own["relevance_score"] for own in session.rerank("who", documents)}
    assert [scores[i] for i in range(4)] == pytest.approx(ideal, abs=0.003) and np.ptp(ideal) > 0.1


@pytest.mark.slow
def test_an_embedders_adapter_is_merged(source, tmp_path):
    model = SentenceTransformer(str(source), device="cpu")
    torch.manual_seed(0)
    settings = {"task_type": "FEATURE_EXTRACTION", "init_lora_weights": False, "lora_alpha": 16}
    model.add_adapter(LoraConfig(target_modules=["v_proj", "up_proj"], **settings))
    model.save(str(tmp_path / "lora"))
    pte = export(tmp_path / "lora", tmp_path / "x.pte", context=128, check=False, **SIZES)
    with llm.Session(pte) as session:
        vectors = session.embed(TEXTS)
    assert cosines(vectors, model.encode(TEXTS)).min() > 0.999
    assert cosines(vectors, ideal_vectors(source, TEXTS)).max() < 0.99


def test_a_rerankers_requests(reranker_pte):
    assert info(reranker_pte)["accuracy"]["score_error"] < 0.01
    assert not read_trailer(reranker_pte)["program"]["opening"]  # all start with the prefix
    with llm.Session(reranker_pte, backend="sim") as session:
        documents = tiny_text(5)
        best, *_ = session.rerank("a", documents)
        given = [{"text": text} for text in documents]
        (only,) = session.rerank("a", given, top_n=1, return_documents=True)
        assert only == best | {"document": given[best["index"]]}

        def tokens(document):
            return session.request({"query": "a", "documents": [document]})["usage"]["total_tokens"]

        assert tokens("<|im_end|>") > tokens("a") + 3  # it stays text
        with pytest.raises(UserError, match=r"'documents\[0\]' is too long"):
            session.rerank("a", [LONG * 4])
        assert session.rerank("a", [LONG * 4], truncation="auto")
        with pytest.raises(UserError, match="shorten the query"):
            session.rerank(LONG * 4, ["a"], truncation="auto")


@pytest.mark.slow
def test_eval_and_a_pack(embedder_pte, reranker_pte, tmp_path, monkeypatch):
    flags = ["--tokens", 100, "--backend", "htp", "--json"]
    assert json.loads(command("eval", reranker_pte, *flags).stdout)["score_error"] < 0.01
    missed = command("eval", embedder_pte, "--tokens", 3000, "--min-cosine", 1, status=3)
    assert "cosine 0.999" in missed.stdout and "of the ten nearest" in missed.stdout
    assert "on text alone" in command("eval", embedder_pte, "--max-kl", 1, status=1).stderr
    pack([embedder_pte], tmp_path / "pack", "mit")
    assert '"feature-extraction"' in (tmp_path / "pack/README.md").read_text()
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "empty"))
    with llm.Session(tmp_path / "pack", backend="sim") as session:
        assert session.embed("a").shape == (64,)


def test_an_embedder_takes_no_adapter_and_saves_nothing(embedder_pte, tmp_path):
    with pytest.raises(UserError, match=r"(?s)take no adapter.*as the model, which merges it"):
        adapt(embedder_pte, {"a": tmp_path})
    (request := tmp_path / "request.json").write_text('{"input": "a"}')
    done = run(embedder_pte, "--request", request, "--save", tmp_path / "chat", status=1)
    assert "was exported to embed" in done.stderr


def test_an_embedder_does_not_replace_the_chat_build(tiny_pte, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_pte(), f"{tiny_model().name}.pte")
    with pytest.raises(UserError, match=r"already holds .* made to generate"):
        export(tiny_model(), task="embed", **SIZES)


def test_what_cannot_be_followed_is_refused_before_the_work(source, tiny_model, tmp_path):
    def refused(why, model, **options):
        with pytest.raises(UserError, match=why):
            export(model, tmp_path / "x.pte", **SIZES, **options)

    other = shutil.copytree(source, tmp_path / "other")
    edit_json(other / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    refused("max and lasttoken pooling", other)
    (other / "modules.json").write_text('[{"type": "a.Transformer"}, {"type": "a.Router"}]')
    refused("has a module Router", other)
    refused("needs a chat template", tiny_model(chat=False), task="rerank")
    refused("does not go with a model with recurrent", tiny_model("qwen3_5_text"), task="embed")
    refused("does not go with --verify", source, verify=8)
    lora = write_adapter(tiny_model(), tmp_path / "lora")
    refused("does not go with --adapter", tiny_model(), task="embed", adapters={"a": lora})


@pytest.mark.slow
def test_the_example_answers_from_the_nearest_file(
    embedder_pte, reranker_pte, tiny_pte, tmp_path, monkeypatch, capsys
):
    def sources(*flags):
        words = [tiny_pte(), embedder_pte, tmp_path, "--backend", "sim", "--max-tokens", 3, *flags]
        monkeypatch.setattr(sys, "argv", ["documents", *map(str, words), "--prompt", question])
        runpy.run_path(str(ROOT / "examples/documents.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    question, *others = tiny_text(4)
    (tmp_path / "right.md").write_text(f"find the answer to: {question}")  # the query's very ids
    (tmp_path / "wrong.txt").write_text("\n".join([*others, "é" * 40]))
    assert sources("--passages", 1, "--passage-tokens", 24) == "[from right.md]"
    assert "wrong.txt" in sources(
        "--passages", 2, "--passage-tokens", 24, "--reranker", reranker_pte
    )
