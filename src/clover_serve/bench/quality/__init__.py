"""Scores a model's answers: `material` is what is asked, `checks` and `perplexity` ask it. See docs/bench.md."""

from typing import Literal

CheckName = Literal["perplexity", "copy", "edit", "tools", "json", "recall", "modes"]
