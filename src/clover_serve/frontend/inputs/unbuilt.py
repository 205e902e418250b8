"""Other servers' fields that would change the reply and are not built. Every route refuses them alike.

A route that does build one, as Completions does `echo`, declares it again.
"""

from clover_serve.frontend.inputs.base import Unbuilt

UNBUILT = {
    # OpenAI's
    "audio": Unbuilt(),
    "best_of": Unbuilt(1),
    "echo": Unbuilt(False),
    "function_call": Unbuilt("none", instead="use tool_choice"),
    "functions": Unbuilt([], instead="use tools"),
    "logprobs": Unbuilt(False),
    "modalities": Unbuilt(["text"]),
    "n": Unbuilt(1),
    "suffix": Unbuilt(""),
    "tool_choice": Unbuilt("none", "auto"),
    "tools": Unbuilt([]),
    "top_logprobs": Unbuilt(0),
    # llama-server's and Ollama's
    "adaptive_target": Unbuilt(-1, -0.01),
    "dry_multiplier": Unbuilt(0),
    "dynatemp_range": Unbuilt(0),
    "grammar_lazy": Unbuilt(False),
    "images": Unbuilt([], instead="put them in a message"),
    "lora": Unbuilt([]),
    "min_keep": Unbuilt(0, 1),
    "mirostat": Unbuilt(0),
    "mirostat_mode": Unbuilt(0),
    "n_indent": Unbuilt(0),
    "n_probs": Unbuilt(0, instead="use logprobs"),
    "post_sampling_probs": Unbuilt(False),
    "reasoning_budget_message": Unbuilt(""),
    "reasoning_format": Unbuilt("auto", "deepseek", "parsed"),
    "system": Unbuilt(""),
    "t_max_predict_ms": Unbuilt(0, -1),
    "template": Unbuilt("", instead="start the server with --chat-template-file"),
    "tfs_z": Unbuilt(1),
    "typ_p": Unbuilt(1),
    "typical_p": Unbuilt(1),
    "xtc_probability": Unbuilt(0),
    # vLLM's
    "allowed_token_ids": Unbuilt([]),
    "bad_words": Unbuilt([], instead="use logit_bias"),
    "chat_template": Unbuilt("", instead="start the server with --chat-template-file"),
    "documents": Unbuilt([], instead="attach them to a message"),
    "guided_whitespace_pattern": Unbuilt(),
    "include_stop_str_in_output": Unbuilt(False),
    "length_penalty": Unbuilt(1),
    "logits_processors": Unbuilt([]),
    "min_tokens": Unbuilt(0),
    "no_repeat_ngram_size": Unbuilt(0),
    "prompt_embeds": Unbuilt(),
    "prompt_logprobs": Unbuilt(instead="use echo and logprobs in Completions"),
    "skip_special_tokens": Unbuilt(True),
    "stop_token_ids": Unbuilt([], instead="use stop"),
    "structural_tag": Unbuilt(),
    "top_a": Unbuilt(0),
    "truncate_prompt_tokens": Unbuilt(),
    "use_beam_search": Unbuilt(False),
}
