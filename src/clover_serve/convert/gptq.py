"""GPTQ (Frantar and others, 2022): rounding that keeps a matrix's outputs near, rather than its weights.

For a row's error e and inputs with second moments H, the output's squared error is e H e'. With H = L L', that is
the sum over columns j of (e_j L_jj + the sum over i > j of e_i L_ij) squared. So columns are rounded from last to
first, and each aims off by the amount that cancels the errors made so far. In this form, which is QuIP's LDLQ,
H is never inverted.
"""

from functools import cached_property

import numpy as np

from .quantize import Floats, FloatType, Quantized, pack, search_grids

PRIOR_TOKENS = 1
"""For each column: how many tokens a Hessian's prior is worth."""

DAMPING = 0.002  # of the mean diagonal. It keeps the factoring stable, however many tokens there are
BLOCKS = (256, 16)  # columns whose errors are passed on in one product, and within those again


class Hessian:
    """The second moments of a matrix's inputs.

    A few tokens span only a few directions, and rounding would push its error into all the others. So the estimate
    leans on a prior, the more the fewer the tokens: another Hessian, or else inputs that are alike in every direction.
    """

    def __init__(self, width: int, prior: "Hessian | None" = None) -> None:
        self.prior = prior
        self.moments = np.zeros((width, width), np.float32)
        self._mass = self._squared_mass = 0.0

    def add(self, inputs: Floats, weights: Floats | None = None) -> None:
        """`inputs` is [tokens, width], and each token's is multiplied by its weight."""
        masses = np.ones(len(inputs)) if weights is None else np.square(weights, dtype=np.float64)
        inputs = inputs if weights is None else inputs * weights[:, None]
        self.moments += inputs.T @ inputs
        self._mass += float(masses.sum())
        self._squared_mass += float(masses @ masses)

    @property
    def tokens(self) -> float:
        """The effective sample size: as many tokens of equal weight would tell as much."""
        return self._mass**2 / self._squared_mass if self._squared_mass else 0.0

    @cached_property
    def estimate(self) -> Floats:
        """Positive definite, with a diagonal of about 1. Nothing can be added afterwards."""
        width, estimate = len(self.moments), self.moments
        mean = float(estimate.diagonal().mean(dtype=np.float64))
        trust = self.tokens / (self.tokens + PRIOR_TOKENS * width) if mean else 0.0
        estimate = estimate / np.float32(mean or 1) * np.float32(trust)
        if self.prior:
            estimate += np.float32(1 - trust) * self.prior.estimate
        estimate[np.diag_indices(width)] += DAMPING + (0 if self.prior else 1 - trust)
        return estimate


class Gptq:
    """Quantizes the rows of any matrices that read one input."""

    def __init__(self, hessian: Hessian) -> None:
        # The columns with the largest inputs are rounded first, while most are left to make up for them.
        moments = hessian.estimate
        self.order = np.argsort(moments.diagonal(), kind="stable")
        factor = np.linalg.cholesky(moments.take(self.order, 0).take(self.order, 1))
        self.feedback = np.ascontiguousarray((factor / factor.diagonal()).T)  # [j, i]: L_ij / L_jj
        self.importance = np.empty(len(factor), np.float32)  # the cost of an error that nothing makes up for
        self.importance[self.order] = factor.diagonal() ** 2

    def quantize(self, values: Floats, bits: int, group_size: int, stored: FloatType) -> Quantized:
        """As `quantize.quantize`, for [rows, width]. The grids are fixed first, so groups keep their columns."""
        scales, biases = search_grids(values, self.importance, bits, group_size, stored)
        columns = np.ascontiguousarray(values.T)[self.order]
        aims, errors, codes = columns.copy(), np.empty_like(columns), np.empty(columns.shape, np.uint8)
        steps, starts = np.ascontiguousarray(scales.T), np.ascontiguousarray(biases.T)
        inverses, top = 1 / np.maximum(steps, np.float32(1e-30)), np.float32(2**bits - 1)

        def round_columns(first: int, end: int, blocks: tuple[int, ...]) -> None:
            if blocks:
                for start in reversed(range(first, end, blocks[0])):
                    stop = min(start + blocks[0], end)
                    aims[start:stop] += self.feedback[start:stop, stop:end] @ errors[stop:end]
                    round_columns(start, stop, blocks[1:])
                return
            for j in reversed(range(first, end)):
                group = self.order[j] // group_size
                aim = aims[j] + self.feedback[j, j + 1 : end] @ errors[j + 1 : end]
                code = np.minimum(np.maximum(np.rint((aim - starts[group]) * inverses[group]), 0), top)
                codes[self.order[j]] = code
                errors[j] = columns[j] - (code * steps[group] + starts[group])

        with np.errstate(over="ignore"):  # a group of equal values has no step, and any code will do
            round_columns(0, len(columns), BLOCKS)
        error, norm = (
            float(np.einsum("ij,ij->i", each, each).sum(dtype=np.float64)) for each in (errors, columns)
        )
        return Quantized(pack(codes.T, bits), scales, biases, error, norm)
