"""The tokenizer and the chat template, from a file's metadata."""

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from clover_serve.convert.writing import as_json
from clover_serve.util.json_fields import JsonFields

TOKENS, TYPES, MERGES = (f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges"))

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLOVER_WORDS = QWEN_WORDS.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
"""How text is split before it is merged. Clover's tokenizer.json does not count a combining mark as part of a word.

A file holds only the pattern's name, and llama.cpp calls both `qwen35`, so the architecture decides.
"""


class Vocabulary:
    """A GGUF file's tokens, from which the pack's tokenizer files are made."""

    def __init__(self, fields: JsonFields, size: int) -> None:
        """`size` is the number of the embedding's rows."""
        fields.require(fields.get("tokenizer.ggml.model") == "gpt2", "tokenizer.ggml.model", '"gpt2"')
        clover = fields.get("general.architecture") == "clover_moe"
        fields.one_of("tokenizer.ggml.pre", "qwen35", *["qwen2"] * clover)
        self.words = CLOVER_WORDS if clover else QWEN_WORDS
        self.fields, self.size = fields, size
        tokens, types = self.strings(TOKENS), fields.integers(TYPES, below=len(TokenType) + 1)
        fields.require(0 < len(tokens) <= size, TOKENS, f"a list of at most the embedding's {size} rows")
        fields.require(len(types) == len(tokens), TYPES, "a list as long as the tokens")
        real = [(token, id_) for id_, token in enumerate(tokens) if types[id_] != TokenType.UNUSED]
        self.ids = dict(real)
        fields.require(len(self.ids) == len(real) and "" not in self.ids, TOKENS, "distinct, and none empty")
        self.added = {token: types[id_] for token, id_ in real if types[id_] != TokenType.NORMAL}
        letters = set("".join(self.ids.keys() - self.added.keys()))
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        fields.require(letters <= alphabet <= self.ids.keys(), TOKENS, "a byte-level vocabulary")

    def strings(self, key: str) -> list[str]:
        values = self.fields.get(key)
        self.fields.require(isinstance(values, list) and all(type(v) is str for v in values), key, "strings")
        return list(values)

    def find(self, key: str, *spellings: str) -> list[int]:
        """The ids that the metadata names under this key, and those of the tokens so spelled."""
        named = self.fields.integers(f"tokenizer.ggml.{key}_token_id", below=self.size)
        return list(dict.fromkeys([*named, *(self.ids[token] for token in spellings if token in self.ids)]))

    def files(self) -> dict[str, bytes]:
        spelled = {id_: token for token, id_ in self.ids.items()}
        roles = {f"{role}_token": self.find(key) for role, key in (("eos", "eos"), ("pad", "padding"))}
        settings = {role: spelled.get(ids[0]) for role, ids in roles.items() if ids}
        files = {
            "tokenizer.json": self.tokenizer().to_str().encode(),
            "tokenizer_config.json": as_json({"tokenizer_class": "PreTrainedTokenizerFast", **settings}),
        }
        if template := self.fields.get("tokenizer.chat_template"):
            self.fields.require(isinstance(template, str), "tokenizer.chat_template", "text")
            files["chat_template.jinja"] = template.encode()
        return files

    def tokenizer(self) -> Tokenizer:
        pairs = [merge.partition(" ")[::2] for merge in self.strings(MERGES)]
        # Clover's mask took an ordinary token's place, and a merge may still name that token.
        merges = [(a, b) for a, b in pairs if a in self.ids and b in self.ids and a + b in self.ids]
        # Added tokens are in the model's vocabulary too, or they would be numbered on from its end.
        tokenizer = Tokenizer(models.BPE(self.ids, merges))
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(self.words), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
                for token, kind in self.added.items()
            ]
        )
        return tokenizer
