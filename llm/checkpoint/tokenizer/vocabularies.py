"""Fast tokenizers from the vocabulary files that come without Hugging Face's JSON."""

import base64
import re
import struct
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from llm.base.console import warn
from llm.checkpoint.store import AGAIN
from llm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Llama 3's format as Meta's own code writes it: with no default system prompt and no date.
LLAMA3_CHAT = (
    "{% macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}"
    "{% endmacro %}"
    "{{ bos_token }}"
    "{% for turn in messages %}{{ header(turn.role) ~ turn.content | trim ~ '<|eot_id|>' }}"
    "{% endfor %}"
    "{{ header('assistant') if add_generation_prompt }}"
)
_LLAMA3_SPECIAL = [  # the 256 ids after the vocabulary, as Llama 3.1 and later name them
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|reserved_special_token_2|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
    *(f"<|reserved_special_token_{index}|>" for index in range(3, 248)),
]
_SPACE = "▁"
# SentencePiece finds its user-defined symbols after it has put the dummy prefix before the text.
# `tokenizers` does so with normalized added tokens, but puts the prefix before those too. So a
# symbol's name starts with this noncharacter, which the normalizer removes along with the prefix.
SYMBOL_MARK = "\ufdd0"


def from_model_file(path: Path, controls: Container[str] = ()) -> "PreTrainedTokenizerFast":
    """Llama 3 and Llama 2 both call their file tokenizer.model."""
    with path.open("rb") as file:
        is_tiktoken = re.match(rb"[\w+/]+=* \d+\s", file.read(64))
    return from_tiktoken(path) if is_tiktoken else from_sentencepiece(path, controls)


def from_tiktoken(path: Path) -> "PreTrainedTokenizerFast":
    """Llama 3's tokenizer. Each line is a token's bytes in base64, and its rank."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise UserError(f"{path} is a damaged tiktoken vocabulary ({error})", AGAIN) from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise UserError(f"{path} is a damaged tiktoken vocabulary (gaps in its ranks)", AGAIN)
    converter: Any = TikTokenConverter()  # its default pattern is Llama 3's
    converter.load_tiktoken_bpe = lambda _: ranks  # its own reader caches files by path, for ever
    tokenizer = converter.converted()
    return _finish(tokenizer, _LLAMA3_SPECIAL, *_LLAMA3_SPECIAL[:2])


def from_sentencepiece(path: Path, controls: Container[str] = ()) -> "PreTrainedTokenizerFast":
    """Like llama2.c and transformers, this keeps runs of spaces whatever the file says.

    User-defined symbols that are among `controls` become special tokens.
    """
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    if not proto.HasField("trainer_spec"):
        raise UserError(f"{path} is neither a SentencePiece model nor a tiktoken vocabulary", AGAIN)
    trainer, kinds = proto.trainer_spec, proto.SentencePiece
    for what, present in {
        "a model type other than BPE": trainer.model_type != trainer.BPE,
        "normalization rules": proto.normalizer_spec.precompiled_charsmap,
        "spaces as suffixes": trainer.treat_whitespace_as_suffix,
        "unescaped spaces": not proto.normalizer_spec.escape_whitespaces,
    }.items():
        if present:
            raise UserError(
                f"{path} is a SentencePiece model with {what}, which is not supported",
                "the runner cannot give its ids: use a checkpoint with another tokenizer",
            )
    if proto.normalizer_spec.remove_extra_whitespaces:
        warn(f"{path} asks to remove extra spaces from text, but the runner keeps them")
    special, symbols = [trainer.unk_id, trainer.bos_id, trainer.eos_id], []
    for id, piece in enumerate(proto.pieces):
        is_symbol = piece.type == kinds.USER_DEFINED
        if piece.type == kinds.CONTROL or (is_symbol and piece.piece in controls):
            special.append(id)
        elif is_symbol and id not in special and " " not in piece.piece:  # which never matches
            symbols.append(id)
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    prefix = proto.normalizer_spec.add_dummy_prefix
    return _from_pieces(pieces, special, prefix, symbols, trainer.byte_fallback)


def from_llama2c(path: Path) -> "PreTrainedTokenizerFast":
    """A SentencePiece model as llama2.c stores it: a score, a length and the text of each piece."""
    data = path.read_bytes()
    pieces = []
    offset = 4  # the longest piece's length
    try:
        while offset < len(data):
            score, length = struct.unpack_from("<fI", data, offset)
            (text,) = struct.unpack_from(f"{length}s", data, offset + 8)
            pieces.append((text.decode().replace(" ", _SPACE), score))
            offset += 8 + length
    except (struct.error, UnicodeDecodeError):
        pieces = []
    if len(pieces) < 3 + 256:
        raise UserError(f"{path} is truncated, or no llama2.c tokenizer", AGAIN)
    # llama2.c writes line breaks around BOS and EOS, for printing.
    pieces[:3] = [(text.strip(), score) for text, score in pieces[:3]]
    return _from_pieces(pieces, [0, 1, 2], dummy_prefix=True)


def _from_pieces(
    pieces: Sequence[tuple[str, float]],
    special_ids: Sequence[int],
    dummy_prefix: bool,
    symbol_ids: Sequence[int] = (),
    byte_fallback: bool = True,
) -> "PreTrainedTokenizerFast":
    """SentencePiece's BPE. `special_ids` starts with unknown, BOS and EOS, or -1 for none."""
    from transformers.tokenization_utils_base import generate_merges

    mark = SYMBOL_MARK if dummy_prefix and symbol_ids else ""
    symbols = {id: mark + pieces[id][0] for id in symbol_ids}
    vocab = {symbols.get(id, text): id for id, (text, _) in enumerate(pieces)}
    special = [pieces[id][0] for id in special_ids if id >= 0]
    whole = [*special, *(pieces[id][0] for id in symbol_ids)]
    merges = generate_merges(vocab, dict(pieces), skip_tokens=whole)
    unknown, bos, eos = (pieces[id][0] if id >= 0 else None for id in special_ids[:3])
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)
    )
    prepend = [normalizers.Prepend(_SPACE)] if dummy_prefix else []
    unmark = [normalizers.Replace(_SPACE + mark, "")] if mark else []
    strip = [decoders.Strip(" ", left=1)] if dummy_prefix else []
    tokenizer.normalizer = normalizers.Sequence(
        [*prepend, *unmark, normalizers.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in symbols.values()])
    return _finish(tokenizer, special, bos, eos)


def _finish(
    tokenizer: Tokenizer, special: Sequence[str], bos: str | None, eos: str | None
) -> "PreTrainedTokenizerFast":
    from llm.checkpoint.tokenizer.timed import TimedTokenizer

    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    if bos is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return TimedTokenizer(tokenizer_object=tokenizer, bos_token=bos, eos_token=eos)
