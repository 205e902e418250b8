"""Counts a running server's tokens a cycle while it copies a file in each form.

    python -m benchmarks.edit_served http://127.0.0.1:8080

A grammar fixes each reply's text, so a small model such as the trained stand-in will do. It still chooses the tokens,
and where it would rather have written something else it spells the text in odd pieces.
"""

import argparse
from pathlib import Path

import httpx2

from benchmarks.edit_cases import FORMS
from clover_serve.bench import rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--file", type=Path, default=Path(rates.__file__))
    parser.add_argument("--lines", type=int, default=45, help="how many of its last lines to copy")
    args = parser.parse_args()

    def post(path: str, **body: object) -> dict:
        return httpx2.post(args.url + path, json=body, timeout=600).raise_for_status().json()

    text = "".join(args.file.read_text().splitlines(True)[-args.lines :]).lstrip("\n")
    print("| Form | Tokens | The tokenizer's | Tokens a cycle |\n|---|---|---|---|")
    for name, (shown, written) in FORMS.items():
        messages = [{"role": "user", "content": f"Repeat this code:\n{shown(text)}"}]
        reply = post("/v1/chat/completions", messages=messages, temperature=0, guided_choice=[written(text)])
        canonical = post("/tokenize", content=written(text))["count"]
        tokens, cycles = reply["timings"]["predicted_n"], reply["timings"]["cycles"]
        print(f"| {name} | {tokens} | {canonical} | {(tokens - 1) / cycles:.1f} |", flush=True)


if __name__ == "__main__":
    main()
