"""Structured output: turns a request's format and tools into an llguidance grammar for the whole reply."""

from clover_serve.chat.grammar.reply import ReplyGrammar, reply_grammar

__all__ = ["ReplyGrammar", "reply_grammar"]
