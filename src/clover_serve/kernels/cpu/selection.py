"""Top-k selection and sampling, of experts and of tokens."""

from ctypes import CDLL, byref, c_float

import mlx.core as mx

from clover_serve.kernels.operands import MAX_DECODE_TOKENS, Codebooks, SamplingArrays
from clover_serve.kernels.reference.sampling import QUOTE_LENGTH, Lookback
from .arrays import address, checked, finish, float_type, require, zeros

MAX_CHOICES = 4096
"""Experts, a draft's candidates and its codes are held on the stack."""


def route(
    library: CDLL,
    logits: mx.array,
    live: mx.array | None,
    count: int,
    top_k: int,
    shared: bool,
    coreset_top_p: float | None,
) -> tuple[mx.array, mx.array]:
    kind = float_type(logits, 2)
    rows, width = logits.shape
    require(0 < top_k <= count <= MAX_CHOICES and count + shared <= width)
    inputs = (address(logits), kind, rows, width, None if live is None else checked(live, mx.int32, 1))
    top_p = None if coreset_top_p is None else byref(c_float(coreset_top_p))
    ids, weights = zeros((rows, top_k + shared), mx.int32), zeros((rows, top_k + shared), mx.float32)
    library.route(address(ids), address(weights), *inputs, count, top_k, shared, top_p)
    return ids, weights


def penalize(
    library: CDLL,
    logits: mx.array,
    counts: mx.array,
    fed: mx.array | None,
    penalties: mx.array,
    bonus_ids: mx.array,
    bonuses: mx.array,
    lookback: Lookback | None = None,
) -> mx.array:
    kind = float_type(logits, 2)
    (rows, width), count = logits.shape, bonus_ids.size
    used = (checked(counts, mx.int32, width), None if fed is None else checked(fed, mx.int32, rows))
    bonus = (checked(bonus_ids, mx.int32, count), checked(bonuses, mx.float32, rows, count), count)
    history: tuple[object, ...] = (None, 0, None, None, 0)
    if fed is not None and lookback is not None:
        require(rows <= MAX_DECODE_TOKENS)
        earlier, words = QUOTE_LENGTH - 2, lookback.quotes.size
        before, leaving = (
            checked(lookback.before, mx.int32, earlier),
            checked(lookback.leaving, mx.int32, MAX_DECODE_TOKENS),
        )
        history = (before, earlier, leaving, checked(lookback.quotes, mx.uint32, words), words)
    out = zeros((rows, width), mx.float32)
    inputs = (address(logits), kind, rows, width, *used, checked(penalties, mx.float32, 3))
    finish(library.penalize(address(out), *inputs, *bonus, *history))
    return out


def draw(library: CDLL, logits: mx.array, positions: mx.array, sampling: SamplingArrays | None) -> mx.array:
    float_type(logits, 2)
    rows, width = logits.shape
    noise: tuple[object, ...] = (None, None, None)
    if sampling is not None:
        filters, seed = checked(sampling.filters, mx.float32, 4), checked(sampling.seed, mx.uint32, 2)
        noise = (checked(positions, mx.int32, rows), filters, seed)
    tokens = zeros((rows,), mx.int32)
    finish(library.draw(address(tokens), checked(logits, mx.float32, rows, width), rows, width, *noise))
    return tokens


def shortlist(library: CDLL, logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    kind = float_type(logits, 2)
    rows, width = logits.shape
    require(0 < count <= width)
    columns, chosen = zeros((rows, count), mx.int32), zeros((rows, count), mx.float32)
    finish(library.shortlist(address(columns), address(chosen), address(logits), kind, rows, width, count))
    return columns, chosen


def logsumexp(library: CDLL, logits: mx.array) -> mx.array:
    kind, out = float_type(logits, 2), zeros(logits.shape[:1], mx.float32)
    library.logsumexp(address(out), address(logits), kind, *logits.shape)
    return out


def select_chain(
    library: CDLL,
    anchor: mx.array,
    columns: mx.array,
    logits: mx.array,
    vocabulary: mx.array,
    hidden: mx.array,
    codebooks: Codebooks,
    counts: mx.array,
    position: mx.array,
    sampling: SamplingArrays,
) -> tuple[mx.array, mx.array]:
    book = codebooks.predecessor
    logit_kind, hidden_kind, book_kind = float_type(logits, 2), float_type(hidden, 2), float_type(book, 2)
    (drafts, candidates), (tokens, rank) = logits.shape, book.shape
    require(max(candidates, rank) <= MAX_CHOICES and hidden.shape == (drafts, rank))
    chain, probs = zeros((drafts + 1,), mx.int32), zeros((drafts,), mx.float32)
    status = library.select_chain(
        *(address(chain), address(probs), checked(anchor, mx.int32, 1)),
        *(checked(columns, mx.int32, drafts, candidates), address(logits), logit_kind, drafts, candidates),
        *(
            checked(vocabulary, mx.int32, vocabulary.size),
            vocabulary.size,
            address(hidden),
            hidden_kind,
            rank,
        ),
        *(address(book), checked(codebooks.successor, book.dtype, tokens, rank), book_kind),
        *(min(tokens, counts.size), checked(counts, mx.int32, counts.size), checked(position, mx.int32, 1)),
        *(checked(sampling.filters, mx.float32, 4), checked(sampling.penalties, mx.float32, 3)),
        checked(sampling.seed, mx.uint32, 2),
    )
    finish(status)
    return chain, probs
