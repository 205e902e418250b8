"""The decoding modes: from a request to its decoder. The scheduler never asks which mode a request uses."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from clover_serve.core import Mode, Request
from clover_serve.model.config import BLOCK_SIZES
from clover_serve.model.draft.dflash import DFlash
from clover_serve.model.draft.dflash2 import DFlash2
from clover_serve.model.draft.mtp import Mtp
from clover_serve.model.segment import Passes, PrefillLimits
from clover_serve.model.target import Target
from clover_serve.util.errors import RequestError
from clover_serve.weights.checkpoint import Checkpoint
from .causal import decode_causal
from .diffusion import decode_diffusion
from .output import SequenceOutput
from .sampling.constraints import Grammars, LogitConstraints
from .sampling.controls import LogitsProcessor
from .sampling.params import GenerationConfig, ResolvedParams
from .sampling.sampler import Sampler
from .sequence import Sequence
from .speculative.adaptive import AdaptiveDrafter
from .speculative.base import BlockDrafter, Drafter
from .speculative.calibration import Floats
from .speculative.costs import Costs
from .speculative.dflash import DFlashDrafter
from .speculative.dflash2 import DFlash2Drafter, EdgeSelector
from .speculative.lookup import PromptLookup
from .speculative.mtp import MOST_ROWS, MtpDrafter
from .speculative.policy import ADAPTIVE_ROWS, WIDE_ROWS, CopyPolicy, WidthPolicy, affords_wide
from .speculative.prefill_only import PrefillOnlyDrafter
from .speculative.preview import PreviewDrafter, PreviewReader
from .speculative.selector import Selector

NO_PREVIEW = (
    "it needs Clover's preview weights, which this model lacks. Qwen3.6 has none, and llama.cpp's converter drops "
    "them from Clover; use a Preview GGUF or the MLX pack"
)
WHY_NOT: dict[Mode, str] = {
    "dflash": "it needs a DFlash2 or DFlash drafter; start the server with --drafter",
    "mtp": (
        "no MTP head is loaded. Most MLX packs have none, so give one with --drafter; beside a DFlash drafter, "
        "the model's own is loaded only with --decode mtp"
    ),
    "spec": NO_PREVIEW,
    "diffusion": NO_PREVIEW,
}


@dataclass(frozen=True)
class ResolvedRequest:
    """A request that has passed every check."""

    settings: ResolvedParams
    decoder: Callable[[Sequence], Passes[None]]
    restore_positions: tuple[int, ...]
    progress: bool
    group: object


class Decoders:
    """A loaded model's target, drafters and sampler, and the decoders that can be made of them."""

    def __init__(
        self,
        target: Target,
        dflash: DFlash | None,
        defaults: GenerationConfig,
        context: int,
        prefill_limits: PrefillLimits,
        tokenizer: Path | None = None,
        mtp: Mtp | None = None,
    ) -> None:
        self.target = target
        self.defaults = defaults
        self.context = context
        self.prefill_limits = prefill_limits
        self.preview = target.config.preview
        controls = LogitsProcessor(target.kernels, defaults, target.config.mask_id)
        self.sampler = Sampler(target.kernels, controls)
        self.grammars = Grammars(tokenizer, target.config.vocabulary, defaults.stop_ids)
        self.dflash, self.mtp = dflash, mtp
        self.selectors: dict[Mode, Selector] = {}  # for each drafter that has a network of its own
        self.reader = PreviewReader(self.sampler)
        self.lookup = PromptLookup()
        # Filled at warm-up, once the costs are known. With no drafter there is one for copies, under "auto".
        self.policies: dict[Mode, WidthPolicy] = {}

        # The modes that draft, the best first, and the widths that each can verify.
        self.widths: dict[Mode, tuple[int, ...]] = {}
        if dflash:
            self.widths["dflash"] = tuple(range(1, dflash.config.block_size + 1))
            self.selectors["dflash"] = (
                EdgeSelector(dflash) if isinstance(dflash, DFlash2) else Selector(dflash)
            )
        if mtp:
            self.widths["mtp"] = tuple(range(1, MOST_ROWS + 1))
            self.selectors["mtp"] = Selector(mtp)
        if self.preview:
            self.widths["spec"] = BLOCK_SIZES[1:]
        diffusion: tuple[Mode, ...] = ("diffusion",) if self.preview else ()
        self.available: tuple[Mode, ...] = ("auto", "causal", *self.widths, *diffusion)

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, defaults: GenerationConfig, context: int, prefill_limits: PrefillLimits
    ) -> "Decoders":
        return cls(
            checkpoint.target,
            checkpoint.dflash,
            defaults,
            context,
            prefill_limits,
            checkpoint.tokenizer,
            checkpoint.mtp,
        )

    def resolve(self, request: Request, default_mode: Mode) -> ResolvedRequest:
        """Raises RequestError. It touches no array, so any thread may call it."""
        settings = ResolvedParams.resolve(request, self.defaults, self.target.config.vocabulary, self.context)
        mode = settings.decode or default_mode
        if mode not in self.available:
            raise RequestError(
                f"Mode {mode} is unavailable: {WHY_NOT.get(mode, 'unknown mode')}.", param="decode"
            )
        if settings.accept == "threshold" and mode != "spec":
            raise RequestError('accept "threshold" is lossy, and only for decode "spec".', param="accept")
        one_of("block_size", settings.block_size, BLOCK_SIZES)
        decoder = self._diffusion(settings) if mode == "diffusion" else self._causal(settings, mode)
        return ResolvedRequest(settings, decoder, request.restore_positions, request.progress, request.group)

    def sequence(self, settings: ResolvedParams, reply: SequenceOutput | None = None) -> Sequence:
        constraints = LogitConstraints(settings, self.grammars)
        return Sequence(
            self.target,
            self.sampler,
            constraints,
            reply or SequenceOutput(settings),
            self.context,
            self.prefill_limits,
        )

    def set_costs(self, costs: dict[Mode, Costs]) -> None:
        """Make a policy for each drafter."""
        self.policies = {
            source: CopyPolicy(own, ADAPTIVE_ROWS, self.lookup)
            if source == "auto"
            else WidthPolicy(own, self.adaptive_rows(source, own.verify), self.lookup)
            for source, own in costs.items()
        }

    def share(self, streams: int) -> None:
        """Told how many sequences are decoding together."""
        for policy in self.policies.values():
            policy.share(streams)

    def drafter(
        self, source: Mode, seq: Sequence, width: int, lossy: bool = False, teaches: bool = False
    ) -> BlockDrafter:
        if isinstance(selector := self.selectors.get(source), EdgeSelector):
            return DFlash2Drafter(selector, seq, width, teaches)
        if source == "dflash":
            assert self.dflash is not None
            return DFlashDrafter(self.dflash, self.selectors[source], seq, width)
        if source == "mtp":
            assert self.mtp is not None
            return MtpDrafter(self.mtp, self.selectors[source], seq, width)
        assert source == "spec" and self.preview is not None
        return PreviewDrafter(
            self.reader.likeliest if lossy else self.reader.drawn, self.preview.mask_id, width
        )

    def adaptive_blocks(self, source: Mode) -> tuple[int, ...]:
        """The rows that a drafter may be asked to fill when no request says how many, the fewest first."""
        most = self.widths[source][-1]
        wide = most >= WIDE_ROWS and self.target.config.moe is None
        return (ADAPTIVE_ROWS, WIDE_ROWS) if wide else (min(ADAPTIVE_ROWS, most),)

    def adaptive_rows(self, source: Mode, verify: Floats | None = None) -> int:
        """The most of those, or with a table of verifies' times, the most that are worth their time."""
        *narrower, widest = self.adaptive_blocks(source)
        return narrower[0] if narrower and verify is not None and not affords_wide(verify) else widest

    def _causal(self, settings: ResolvedParams, mode: Mode) -> Callable[[Sequence], Passes[None]]:
        source: Mode = next(iter(self.widths), "causal") if mode == "auto" else mode
        lossy, width, sampler = settings.accept == "threshold", settings.draft_width, self.sampler
        plain = source == "causal" or (width == 1 and not lossy)
        if not plain:
            one_of("draft_width", width, self.widths[source])
        rules = (sampler.threshold, sampler.uncontrolled) if lossy else (sampler.exact, sampler.exact)

        def decoder(seq: Sequence) -> Passes[None]:
            drafter = Drafter()
            if not plain and (width or lossy):  # a lossy reply depends on the width, so nothing may vary it
                drafter = self.drafter(source, seq, width or self.adaptive_rows(source), lossy)
            elif not plain:
                policy = self.policies[source]
                block = self.drafter(source, seq, policy.rows, teaches=True)
                drafter = AdaptiveDrafter(block, policy, mode == "auto")
            elif mode == "auto" and width is None and mode in self.policies:
                drafter = AdaptiveDrafter(drafter, self.policies[mode], optional=True)
            keeps_drafter_state = source in self.selectors and not plain
            return decode_causal(
                seq, drafter if keeps_drafter_state else self._keeping_drafter_cache(seq, drafter), *rules
            )

        return decoder

    def _diffusion(self, settings: ResolvedParams) -> Callable[[Sequence], Passes[None]]:
        preview = self.preview
        assert preview is not None
        size = settings.block_size or preview.block_size
        threshold = preview.threshold if settings.threshold is None else settings.threshold
        return lambda seq: decode_diffusion(
            seq, self._keeping_drafter_cache(seq, Drafter()), preview.mask_id, size, threshold
        )

    def _keeping_drafter_cache(self, seq: Sequence, drafter: Drafter) -> Drafter:
        source = next(iter(self.selectors), None)
        return (
            PrefillOnlyDrafter(drafter, self.drafter(source, seq, 1))
            if source and seq.restore_positions
            else drafter
        )


def one_of(name: str, value: int | None, allowed: tuple[int, ...]) -> None:
    if value is not None and value not in allowed:
        raise RequestError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value}.", param=name)
