"""Lays out the files in `stored/` as they lay on the disk of the release's user."""

import json
import os
import shutil
from pathlib import Path

HERE = Path(__file__).parent
STORED = HERE / "stored"
ROOT_MARK = "@ROOT@"  # stands in the stored files for the folder that held them
WEIGHTS_DATE = 1_700_000_000  # the disk cache and imports are keyed by it
NUMERICS = "--kernels", "reference", "--dtype", "float32"  # which every machine has
LONG_PROMPT = [10 + n * n % 251 for n in range(2100)]  # past one whole block of the disk cache
TUNING = "tune-drafter", "--model", "clover", "--data", str(STORED / "prompts.txt"), "--max-tokens", "16"


def restore(root):
    """Returns the variables that make `root` the user's CLOVER_HOME and Hugging Face cache."""
    shutil.copytree(STORED / "home", root / "home")
    for path in (root / "home").rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(ROOT_MARK.encode(), os.fsencode(root)))
    for path in root.glob("home/tuned/*/*"):
        os.utime(path, (WEIGHTS_DATE, WEIGHTS_DATE))
    for path in (root / "home" / "downloads").iterdir():
        receipt = json.loads(path.read_bytes())
        snapshot, source = Path(receipt["folder"]), STORED / ("drafter" if "DFlash2" in path.name else "pack")
        blobs = snapshot.parent.parent / "blobs"
        for folder in (snapshot, blobs):
            folder.mkdir(parents=True)
        for name, digest in receipt["hashes"].items():
            shutil.copyfile(source / name, blobs / digest)
            os.utime(blobs / digest, (WEIGHTS_DATE, WEIGHTS_DATE))
            (snapshot / name).symlink_to(blobs / digest)
    return {"CLOVER_HOME": str(root / "home"), "HF_HUB_CACHE": str(root / "hub"), "HF_HUB_OFFLINE": "1"}


def with_fixed_paths(env):
    folders = [str(HERE / "fixed_paths"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return env | {"PYTHONPATH": os.pathsep.join(folders)}


def complete(http, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 12, "logprobs": 0, "return_token_ids": True, **fields}
    return http.post("/v1/completions", json=body).raise_for_status().json()
