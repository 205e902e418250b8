"""What to type here for the flags of llama.cpp and other servers, which people paste from model cards."""

from collections.abc import Sequence
from itertools import takewhile

_ADVICE = {
    "-ngl --gpu-layers --n-gpu-layers -dev --device -mg --main-gpu -sm --split-mode -ts --tensor-split "
    "-ngld --gpu-layers-draft --n-gpu-layers-draft -fit --fit": "not needed, since the whole model runs on one device",
    "-fa --flash-attn": "not needed, since attention is always fused",
    "--jinja": "not needed, since the model's chat template is always used",
    "-b --batch-size -ub --ubatch-size": "not needed, since passes are sized to the machine",
    "-np --parallel -cb --cont-batching -kvu --kv-unified": "not needed, since requests are always batched",
    "--mlock --mmap --no-mmap": "not needed, since the weights are kept in memory",
    "--cache-reuse --cache-prompt --ctx-checkpoints --swa-full": "not needed, since prompts are always cached",
    "--context-shift --no-context-shift": "not needed, since the context is never shifted",
    "--metrics --webui --no-webui": "not needed, since /metrics and the chat page are always served",
    "--reasoning-format": "not needed, since reasoning always comes in a field of its own",
    "-t --threads -tb --threads-batch": "not needed on a Mac; for the CPU, set CLOVER_THREADS",
    "-ctk -ctv --cache-type-k --cache-type-v": "use --kv-bits 8 or 4, or nothing for full precision",
    "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": "not needed, since experts that do not fit "
    "are read from disk; --expert-cache GB sets how many are held",
    "-cram --cache-ram": "use --memory-limit GB, which covers the cache too",
    "--slot-save-path": "use --disk-cache",
    "--spec-type": "use --decode causal, mtp or dflash, or nothing to let the server choose",
    "--spec-draft-n-max --draft-max --draft-n": "use --draft-width with one more, or nothing to let it adapt",
    "--spec-draft-n-min --spec-draft-p-min --draft-min --draft-p-min": "not needed, since drafting adapts",
    "-hff --hf-file": "name the file with the repository, as in -hf OWNER/REPO:FILE.gguf",
    "-hft --hf-token": "set HF_TOKEN",
    "--offline": "set HF_HUB_OFFLINE=1",
    "-n --predict --n-predict": "use --max-tokens",
    "-s": "use --seed",
    "-rea --reasoning": "use --reasoning-effort none to switch thinking off; it is on by default",
    "--reasoning-budget --thinking-token-budget": "use --thinking-budget",
    "--default-reasoning-effort": "use --reasoning-effort",
    "--chat-template": "use --chat-template-file",
    "--rope-scaling --rope-scale --yarn-orig-ctx": "not needed: set --context, up to the model's limit",
    "--sleep-idle-seconds --idle-release": "use --idle-unload",
    "--models-dir --models-preset --models-max": "use --switch-models",
    "--model-id": "use --alias",
    "--api-key-file": "set CLOVER_API_KEY, or api-key in the settings file",
    "--log-file": "use `clover-serve start`, and then `clover-serve logs`",
    "--embedding --embeddings": "use --embedding-model REPO, beside the chat model",
    "--rerank --reranking": "not available: this server has no reranker",
}
ADVICE = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def advice_for(words: Sequence[str]) -> list[str]:
    """A line for each such flag. All are named at once, since a pasted command has many."""
    flags = (word.partition("=")[0] for word in takewhile(lambda word: word != "--", words))
    return [f"{flag}: {ADVICE[flag]}" for flag in dict.fromkeys(flags) if flag in ADVICE]
