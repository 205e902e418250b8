"""A model's special tokens, gathered from all the files that name them."""

from pathlib import Path

from clover_serve.util.json_fields import JsonFields

END_OF_TURN = "<|im_end|>"
"""Every model of this family ends its turns with it, even where no file says so."""


def special_tokens(folder: Path) -> dict[str, str]:
    """Their spellings by their roles, such as `eos_token`."""
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        fields = JsonFields.read_optional(folder / name)
        extra = fields.get("extra_special_tokens")
        for role, token in {**(extra if isinstance(extra, dict) else {}), **fields.values}.items():
            spelling = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(spelling, str):
                tokens[role] = spelling
    return tokens


def generation_settings(folder: Path, vocabulary: int) -> JsonFields:
    """generation_config.json, with every file's end tokens. The real config.json files leave out the end of a turn."""
    config = JsonFields.read(folder / "config.json")
    generation = JsonFields.read_optional(folder / "generation_config.json")
    ids = {
        *generation.integers("eos_token_id", vocabulary),
        *config.integers("eos_token_id", 2**31),
        *config.section("text_config").integers("eos_token_id", vocabulary),
        *_ids_of(folder, {END_OF_TURN, special_tokens(folder).get("eos_token", END_OF_TURN)}),
    }
    ends = sorted(token for token in ids if token < vocabulary)
    return JsonFields({**generation.values, "eos_token_id": ends}, generation.source)


def _ids_of(folder: Path, spellings: set[str]) -> list[int]:
    """tokenizer.json takes a while to parse, so it is read only if the tokenizer's settings do not have them."""
    listed = JsonFields.read_optional(folder / "tokenizer_config.json").section("added_tokens_decoder")
    ids = {str(listed.section(id_).get("content")): int(id_) for id_ in listed.values if id_.isdecimal()}
    if not spellings <= ids.keys() and (folder / "tokenizer.json").is_file():
        tokenizer = JsonFields.read(folder / "tokenizer.json")
        ids = {
            str(token.get("content")): token.integer("id", least=0)
            for token in tokenizer.sections("added_tokens")
        }
    return [ids[spelling] for spelling in spellings & ids.keys()]
