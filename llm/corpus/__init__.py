"""Calibration text: from files as people save them to sequences of token ids."""

from llm.corpus.decoding import read_text
from llm.corpus.document import Document, Message
from llm.corpus.files import default_files, held_out_files, read_documents
from llm.corpus.selection import sequences, warn_if_short

__all__ = [
    "Document",
    "Message",
    "default_files",
    "held_out_files",
    "read_documents",
    "read_text",
    "sequences",
    "warn_if_short",
]
