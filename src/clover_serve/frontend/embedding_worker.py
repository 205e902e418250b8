"""A program that embeds texts with sentence-transformers: a line of JSON in, and a line out.

It runs as a process of its own, on the CPU and at a low priority, so that embedding never holds up a reply.
It ends when its input does.
"""

import base64
import json
import os
import sys
from typing import Any

BATCH = 16


def embed(model: Any, texts: list[str], truncate: bool, dimensions: int | None) -> dict[str, Any]:
    limit = model.max_seq_length or sys.maxsize
    counts = [len(model.tokenizer(text, verbose=False)["input_ids"]) for text in texts]
    if not truncate and max(counts) > limit:
        return {"overlong": [counts.index(max(counts)), max(counts), limit]}
    vectors = model.encode(texts, batch_size=BATCH, normalize_embeddings=True, truncate_dim=dimensions)
    return {
        "vectors": [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors],
        "tokens": sum(min(count, limit) for count in counts),
    }


def main(name: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # libraries print
    os.nice(19)
    try:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(name, device="cpu", trust_remote_code=False)
        print(json.dumps({"dimensions": len(model.encode("a"))}), file=answers, flush=True)
    except Exception as error:  # the library raises many kinds
        print(json.dumps({"error": str(error).partition("\n")[0]}), file=answers, flush=True)
        return
    for line in sys.stdin:
        print(json.dumps(embed(model, **json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
