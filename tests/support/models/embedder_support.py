"""Tiny embedders and rerankers, written and run by sentence-transformers and transformers."""

import json

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tiny import END_OF_TEXT, tiny_checkpoint, tiny_model, tiny_tokenizer
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm.export import export

SIZES = {"soc": "SA8255", "emulator": True, "prefill": 32, "calibration_tokens": 2048}
PROMPTS = {"query": "find the answer to: ", "document": ""}


def write_embedder(folder, pooling="lasttoken", *after, bos=False, chat=False, **options):
    """As Qwen3-Embedding: it has no head, and its tokenizer ends each text with a token."""
    tiny_model("qwen3", tie_word_embeddings=False).model.save_pretrained(folder)
    tokenizer, end = tiny_tokenizer(chat), "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{end} $A" if bos else f"$A {end}", special_tokens=[(end, END_OF_TEXT)]
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    parts = [
        modules.Transformer(str(folder), max_seq_length=options.pop("max_seq_length", None)),
        modules.Pooling(64, pooling, include_prompt=options.pop("include_prompt", True)),
        *(make() for make in after),
    ]
    SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu", **options).save(str(folder))
    return folder


def write_cross_encoder(folder):
    """Its template takes the roles query and document. Returns sentence-transformers' model."""
    tiny_checkpoint(folder, "qwen3")
    (folder / "chat_template.jinja").write_text(
        "{% macro said(role) %}"
        "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
        "{% endmacro %}<|im_start|>user\n<Instruct>: {{ said('system') }}\n"
        "<Query>: {{ said('query') }}\n<Document>: {{ said('document') }}<|im_end|>"
    )
    parts = [modules.Transformer(str(folder), transformer_task="text-generation"), LogitScore(7, 9)]
    CrossEncoder(modules=parts, prompts=PROMPTS, default_prompt_name="query").save(str(folder))
    return CrossEncoder(str(folder), device="cpu")


def as_older_releases_wrote(folder):
    """The files of sentence-transformers 2 to 4, which most models on the hub have."""
    listed = json.loads((folder / "modules.json").read_text())
    for own in listed:
        own["type"] = "sentence_transformers.models." + own["type"].rpartition(".")[2]
    (folder / "modules.json").write_text(json.dumps(listed))
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(pooling | {"pooling_mode_lasttoken": True})
    )
    (folder / "sentence_bert_config.json").unlink()
    return folder


def export_embedder(folder):
    source = as_older_releases_wrote(
        write_embedder(folder / "embedder", "lasttoken", modules.Normalize)
    )
    export(source, folder / "embedder.pte", context=(64, 128), **SIZES)


def ideal_vectors(folder, texts, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def ideal_scores(folder, query, documents, instruction=None):
    """In the steps of Qwen3-Reranker's model card, but with no thinking, which ChatML lacks."""
    model, tokenizer = (
        auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    task = (
        instruction or "Given a web search query, retrieve relevant passages that answer the query"
    )
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    no, yes = (tokenizer.encode(word)[0] for word in ("no", "yes"))
    scores = []
    for document in documents:
        parts = (
            f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n",
            f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}",
            "<|im_end|>\n<|im_start|>assistant\n",
        )
        with torch.no_grad():
            logits = model(
                torch.tensor([[i for part in parts for i in tokenizer.encode(part)]])
            ).logits
        scores.append(logits[0, -1, [no, yes]].softmax(0)[1].item())
    return scores
