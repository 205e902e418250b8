"""Replies for `edit_replay`: a git repository's commits, written as the reads and edits of coding agents."""

import difflib
import json
import subprocess
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

CODE = (".py", ".js", ".ts", ".go", ".rs", ".java", ".c")
LARGEST_READ, LARGEST_WRITE, MOST_CHANGED = 40_000, 6_000, 80  # characters, characters, lines
SEARCHED_COMMITS = 1500


def numbered(margin: str) -> Callable[[str], str]:
    return lambda text: "".join(margin.format(n) + line for n, line in enumerate(text.splitlines(True), 1))


def crlf(text: str) -> str:
    return text.replace("\n", "\r\n")


def in_json(text: str) -> str:
    return json.dumps({"text": text}, ensure_ascii=False)


FORMS: dict[str, tuple[Callable[[str], str], Callable[[str], str]]] = {
    "plain (Pi, aider)": (str, str),
    "`12: ` (opencode)": (numbered("{}: "), str),
    "`12` and a tab (Claude Code)": (numbered("{}\t"), str),
    "`    12→` (older Claude Code)": (numbered("{:6}→"), str),
    "`nl -ba`, `cat -n`": (numbered("{:6}\t"), str),
    "`L12: ` (Codex)": (numbered("L{}: "), str),
    "`00012` and a bar (older opencode)": (numbered("{:05}| "), str),
    "`path:12:` (grep, rg)": (numbered("src/v2/core.py:{}:"), str),
    "`path-12- ` (Pi's grep)": (numbered("src/core.py-{}- "), str),
    "`  Line 12: ` (opencode's grep)": (numbered("  Line {}: "), str),
    "a diff's `+`": (numbered("+"), str),
    "plain, to a patch's `-`": (str, numbered("-")),
    "`nl -ba`, to a patch's `+`": (numbered("{:6}\t"), numbered("+")),
    "`12: `, to a patch's context": (numbered("{}: "), numbered(" ")),
    "plain, to `12: `": (str, numbered("{}: ")),
    "CRLF, to LF": (lambda text: crlf(numbered("{}\t")(text)), str),
    "LF, to CRLF": (numbered("{}: "), crlf),
    "`12: `, to a JSON string": (numbered("{}: "), in_json),
    "a JSON string, to plain": (lambda text: in_json(numbered("{}|")(text)), str),
    "a JSON string, to a patch in one": (in_json, lambda text: in_json(numbered("-")(text))),
    "indented further": (numbered("{}: "), lambda text: textwrap.indent(text, "    ")),
    "indented less": (lambda text: numbered("{}\t")(textwrap.indent(text, "    ")), str),
    "spaces, to tabs": (lambda text: text.expandtabs(4), lambda text: text.replace("    ", "\t")),
}
"""How a text is shown to the model, and how the model writes it."""


@dataclass(frozen=True)
class Change:
    """What a commit did to one file."""

    message: str
    path: str
    before: str
    after: str

    def hunks(self, context: int) -> Iterator[list[tuple[str, str]]]:
        """Each hunk's lines, with their markers."""
        old, new = self.before.splitlines(), self.after.splitlines()
        for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(context):
            lines = []
            for tag, i, j, k, m in group:
                lines += [(" " if tag == "equal" else "-", line) for line in old[i:j]]
                lines += [("+", line) for line in new[k:m] if tag != "equal"]
            yield lines

    def replacements(self) -> Iterator[tuple[str, str]]:
        """Each hunk's old and new text, with two lines around it."""
        for hunk in self.hunks(2):
            old, new = ("\n".join(line for marker, line in hunk if marker != other) for other in "+-")
            yield old, new


@dataclass(frozen=True)
class Turn:
    """The text that a conversation gains before a reply, and the reply."""

    prompt: str
    reply: str


def call(name: str, **arguments: str) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def turn(change: Change, listing: str, reply: str) -> Turn:
    """The task, the agent's call to read the file, and the listing that came back, in Qwen's template."""
    opening = "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    return Turn(
        f"<|im_start|>user\n{change.message.partition(chr(10))[0]}<|im_end|>\n"
        f"{opening}{call('read', path=change.path)}<|im_end|>\n"
        f"<|im_start|>user\n<tool_response>\n{listing}\n</tool_response><|im_end|>\n{opening}",
        reply + "<|im_end|>\n",
    )


def pi(change: Change) -> Turn:
    edits = [{"oldText": old, "newText": new} for old, new in change.replacements()]
    return turn(
        change, change.before, call("edit", path=change.path, edits=json.dumps(edits, ensure_ascii=False))
    )


def opencode(change: Change) -> Turn:
    calls = (call("edit", filePath=change.path, oldString=a, newString=b) for a, b in change.replacements())
    return turn(change, numbered("{}: ")(change.before), "\n".join(calls))


def claude_code(change: Change) -> Turn:
    calls = (
        call("Edit", file_path=change.path, old_string=a, new_string=b) for a, b in change.replacements()
    )
    return turn(change, numbered("{}\t")(change.before), "\n".join(calls))


def codex(change: Change) -> Turn:
    hunks = "".join(
        "@@\n" + "".join(f"{marker}{line}\n" for marker, line in hunk) for hunk in change.hunks(3)
    )
    patch = f"*** Begin Patch\n*** Update File: {change.path}\n{hunks}*** End Patch"
    return turn(change, numbered("{:6}\t")(change.before), call("apply_patch", input=patch))


def aider(change: Change) -> Turn:
    blocks = (
        f"{change.path}\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"
        for old, new in change.replacements()
    )
    return turn(change, change.before, "\n\n".join(blocks))


def whole_file(change: Change) -> Turn:
    return turn(
        change, numbered("{}: ")(change.before), call("write", filePath=change.path, content=change.after)
    )


AGENTS = {"Pi": pi, "opencode": opencode, "Claude Code": claude_code, "Codex": codex, "aider": aider}


class Repository:
    """A git repository's recent commits, the newest first."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def git(self, *arguments: str) -> str:
        output = subprocess.run(["git", "-C", self.path, *arguments], check=True, capture_output=True).stdout
        return output.decode(errors="replace")

    def changes(self, kind: str, largest: int) -> Iterator[Change]:
        """From each commit, one source file of at most that size that it modified (`M`) or added (`A`)."""
        options = f"-{SEARCHED_COMMITS}", "--no-merges", f"--diff-filter={kind}", "--name-only"
        for entry in self.git("log", *options, "--format=%x00%H%x01%B%x01").split("\0")[1:]:
            commit, message, paths = entry.split("\x01")
            if path := next((path for path in paths.splitlines() if path.endswith(CODE)), None):
                before = self.git("show", f"{commit}^:{path}") if kind == "M" else ""
                change = Change(message, path, before, self.git("show", f"{commit}:{path}"))
                if 500 < len(change.after) <= largest and (
                    kind == "A" or 0 < sum(map(len, change.hunks(0))) <= MOST_CHANGED
                ):
                    yield change

    def explanations(self) -> Iterator[str]:
        """The prose of long commit messages."""
        for body in self.git("log", "--no-merges", "--format=%b%x00").split("\0"):
            paragraphs = (" ".join(paragraph.split()) for paragraph in body.split("\n\n"))
            prose = "\n\n".join(
                p for p in paragraphs if p.endswith(".") and "://" not in p and p[0].isalpha()
            )
            if 300 < len(prose) < 3000:
                yield prose


def conversations(repository: Repository, count: int) -> dict[str, list[Turn]]:
    """For each kind of reply, that many turns, the oldest first. New code and prose follow the read of another file."""

    def first(items: Iterator, count: int) -> list:
        return [item for _, item in zip(range(count), items, strict=False)][::-1]

    edits = first(repository.changes("M", LARGEST_READ), count)
    found = {name: [agent(change) for change in edits] for name, agent in AGENTS.items()}
    found["whole file"] = [
        whole_file(each) for each in first(repository.changes("M", LARGEST_WRITE), count // 4)
    ]
    added = first(repository.changes("A", LARGEST_WRITE), count // 2)
    for name, replies in (
        ("new code", [call("write", filePath=change.path, content=change.after) for change in added]),
        ("prose", first(repository.explanations(), count)),
    ):
        pairs = zip(edits, replies, strict=False)
        found[name] = [turn(change, numbered("{}: ")(change.before), reply) for change, reply in pairs]
    return found
