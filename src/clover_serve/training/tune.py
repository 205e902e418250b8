"""`tune-drafter` from end to end: measure, collect, train, measure again, and install what is better."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clover_serve.core import EngineOptions
from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.dflash_config import DFlash2Config, is_dflash2
from clover_serve.store.tuned import install, tuned_drafter, tuned_folder
from clover_serve.util.disk import amount, fingerprint
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.index import weight_files
from .data import PromptEntry
from .fit import Recipe, Trainer
from .prompts import Split, check_room, encode, split
from .samples import Sample, sample_bytes
from .student import read_dense
from .teacher import Example, Teacher, collect, sample_path
from .workspace import bytes_in, reserve, workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuningResult:
    """What a run measured on the held-out prompts, and where it installed the drafter, if it did."""

    before: float  # tokens per cycle
    after: float
    prompts: int  # that they were measured on
    installed: Path | None


def tune(
    options: EngineOptions, entries: Sequence[PromptEntry], recipe: Recipe, max_tokens: int
) -> TuningResult:
    """Training starts from the pair's installed drafter if there is one, as that is the one to beat."""
    if options.drafter is None:
        raise CloverError("This model has no drafter to tune. Give a DFlash2 drafter with --drafter.")
    target = TargetConfig.read(JsonFields.read(options.model / "config.json"))
    if not is_dflash2(fields := JsonFields.read(options.drafter / "config.json")):
        raise CloverError(
            f"{options.drafter} is not a DFlash2 drafter, and no other kind can be tuned. Give one with --drafter."
        )
    config = DFlash2Config.read(fields, target)
    read_dense(options.drafter)  # a quantized one is refused now, not after the replies
    start = tuned_drafter(options.model, options.drafter) or options.drafter
    destination, options = tuned_folder(options.model, options.drafter), replace(options, drafter=start)
    places = encode(options.model, entries, target.context)
    prompts = split(places)
    log.info("Tuning %s on %d prompts, with %d more kept out.", start, *map(len, prompts))

    identity = (fingerprint(options.model), fingerprint(start), options.dtype, max_tokens, prompts)
    with workspace(*identity) as work:
        lengths = [len(example.prompt) for example in prompts.training]
        aux_bytes = sum(
            sample_bytes(config, target.hidden, n, min(max_tokens, target.context - n)) for n in lengths
        )
        # The result, and the training state twice over while it is replaced.
        reserve(work, aux_bytes + 3 * sum(path.stat().st_size for path in weight_files(start)))

        before, samples = prepare_samples(options, prompts, places, max_tokens, work)
        Trainer(options, samples, recipe, work).train(built := work / "drafter")
        with Teacher(replace(options, drafter=built), max_tokens) as teacher:
            after = teacher.tokens_per_cycle(prompts.held_out, "Measuring after")

        if after > before:
            install(built, destination, {"before": before, "after": after})
            shutil.rmtree(work)
        else:
            shutil.rmtree(built)
            log.info("The replies (%s) stay in %s for another try.", amount(bytes_in(work)), work)
    return TuningResult(before, after, len(prompts.held_out), destination if after > before else None)


def prepare_samples(
    options: EngineOptions, prompts: Split, places: dict[Example, str], max_tokens: int, work: Path
) -> tuple[float, list[Sample]]:
    """All that training needs of the target, which is loaded only if some of that is missing."""
    before = read_baseline(work / "before.json")
    found = [Sample.read(sample_path(work, index)) for index in range(len(prompts.training))]
    samples = [sample for sample in found if sample]
    if samples:
        log.info("Resuming, with %d of %d replies collected.", len(samples), len(found))
    if before is None or len(samples) < len(found):
        with Teacher(options, max_tokens) as teacher:
            check_room(places, teacher.decoders.context)
            if before is None:
                before = teacher.tokens_per_cycle(prompts.held_out, "Measuring before")
                (work / "before.json").write_text(f"{before}\n")
            samples = collect(teacher, prompts.training, work)
    return before, samples


def read_baseline(path: Path) -> float | None:
    try:
        return float(path.read_bytes())
    except (OSError, ValueError):
        return None
