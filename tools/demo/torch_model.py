"""Clover's two pathways in PyTorch, over whole batches, with parameters named as in the Hub's checkpoint.

The product's own layers take one sequence and one DeltaNet row at a time, which is too slow to train on a CPU.
`pack.check` holds the two to the same logits.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batches import DemoBatch
from .vocabulary import FORMS, Vocabulary, places_in_order

HIDDEN = 128
LAYERS = ("linear_attention", "full_attention") * 2
HEADS, HEAD_DIM, ROTATED, THETA = 4, 32, 16, 10_000
DELTA_HEADS, KEY_DIM, VALUE_DIM, TAPS, RIGHT_TAPS = 2, 32, 64, 4, 3
EXPERTS, TOP_K, EXPERT_WIDTH, CORESET_TOP_P = 4, 2, 64, 0.9
EPS = 1e-6


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    return layer


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + EPS)


class TorchNorm(nn.Module):
    """RMSNorm, which stores its multiplier less `centre`."""

    def __init__(self, size: int, start: float = 1.0, centre: float = 1.0) -> None:
        super().__init__()
        self.weight, self.centre = nn.Parameter(torch.full((size,), start - centre)), centre

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.centre + self.weight, EPS)


class TorchAttention(nn.Module):
    """Gated attention."""

    def __init__(self) -> None:
        super().__init__()
        width = HEADS * HEAD_DIM
        self.q_proj, self.k_proj, self.v_proj = (linear(HIDDEN, n * width) for n in (2, 1, 1))
        self.o_proj = linear(width, HIDDEN, 0.2)
        self.q_norm, self.k_norm = TorchNorm(HEAD_DIM, 1.3), TorchNorm(HEAD_DIM, 1.3)

    def forward(self, h: Tensor, batch: DemoBatch) -> Tensor:
        q, gate = self.q_proj(h).unflatten(-1, (HEADS, -1)).chunk(2, -1)
        k, v = (project(h).unflatten(-1, (HEADS, -1)) for project in (self.k_proj, self.v_proj))
        angles = batch.positions[..., None, None] * THETA ** (-torch.arange(0, ROTATED, 2) / ROTATED)
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b, rest = x.split([ROTATED // 2, ROTATED // 2, HEAD_DIM - ROTATED], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

        heads = (x.transpose(1, 2) for x in (rotate(self.q_norm(q)), rotate(self.k_norm(k)), v))
        mixed = F.scaled_dot_product_attention(*heads, batch.bias[:, None]).transpose(1, 2)
        return self.o_proj((mixed * gate.sigmoid()).flatten(2))


class TorchDeltaNet(nn.Module):
    """Gated DeltaNet, with Clover's form of it for preview blocks."""

    WIDTHS = (DELTA_HEADS * KEY_DIM, DELTA_HEADS * KEY_DIM, DELTA_HEADS * VALUE_DIM)

    def __init__(self) -> None:
        super().__init__()
        channels, values = sum(self.WIDTHS), self.WIDTHS[2]
        self.in_proj_qkv, self.in_proj_z = linear(HIDDEN, channels), linear(HIDDEN, values)
        self.in_proj_a, self.in_proj_b = linear(HIDDEN, DELTA_HEADS, 0.1), linear(HIDDEN, DELTA_HEADS, 0.1)
        self.out_proj, self.norm = linear(values, HIDDEN, 0.2), TorchNorm(VALUE_DIM, centre=0)
        # Each channel starts by reading one earlier row, so that copying has something to match from the start.
        self.conv1d = nn.Conv1d(channels, channels, TAPS, groups=channels, bias=False)
        self.conv1d.weight.data = F.one_hot(torch.arange(channels) % TAPS)[:, None].float()
        self.conv_right_weight = nn.Parameter(torch.zeros(channels, 1, RIGHT_TAPS))
        self.A_log = nn.Parameter(torch.linspace(1, -2, DELTA_HEADS))
        self.dt_bias = nn.Parameter(torch.zeros(DELTA_HEADS))
        self.bd_softmax_logit_scale = nn.Parameter(torch.full((DELTA_HEADS,), 6.0))
        self.bd_softmax_history_bias = nn.Parameter(torch.full((DELTA_HEADS,), 6.0))
        self.bd_softmax_history_c = nn.Parameter(torch.full((DELTA_HEADS,), 0.5))

    def forward(self, h: Tensor, batch: DemoBatch) -> Tensor:
        rows = batch.rows
        u, block_u = self.in_proj_qkv(h).split([rows, h.shape[1] - rows], 1)
        u = F.pad(u, (0, 0, TAPS - 1, 0))
        q, k, v = self.heads(u, self.conv1d.weight)
        log_decay = -self.A_log.exp() * F.softplus(self.in_proj_a(h)[:, :rows] + self.dt_bias)
        beta = self.in_proj_b(h)[:, :rows].sigmoid().mT[..., None]

        # The memory after row t is the sum over s <= t of decay[t, s] * written[s] * k[s]. What each row
        # writes depends on the rows before it, which makes a triangular system.
        total = log_decay.mT.cumsum(-1)
        decay = (total[..., None] - total[..., None, :]).clamp(-30, 0).exp().tril()
        overlap = (beta * k) @ k.mT * decay
        written = torch.linalg.solve_triangular(overlap, beta * v, upper=False, unitriangular=True)
        out = (q @ k.mT * decay) @ written / math.sqrt(KEY_DIM)
        if batch.starts.numel():
            out = torch.cat([out, self.preview(block_u, u, k, written, decay, batch)], 2)
        z = self.in_proj_z(h).unflatten(-1, (DELTA_HEADS, -1))
        return self.out_proj((self.norm(out.transpose(1, 2)) * F.silu(z)).flatten(2))

    def heads(self, u: Tensor, taps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[batch, padded rows, channels] to q, k and v, each [batch, heads, rows, dim]."""
        mixed = F.conv2d(u.mT[:, :, None], taps[:, :, None], groups=len(taps))[:, :, 0].mT
        q, k, v = (
            x.unflatten(-1, (DELTA_HEADS, -1)).transpose(1, 2) for x in F.silu(mixed).split(self.WIDTHS, -1)
        )
        return unit(q), unit(k), v

    def preview(
        self, own: Tensor, u: Tensor, keys: Tensor, written: Tensor, decay: Tensor, batch: DemoBatch
    ) -> Tensor:
        starts, size = batch.starts, batch.size
        sequence = torch.arange(len(starts))[:, None]
        before = u[sequence[..., None], starts[..., None] + torch.arange(TAPS - 1)]
        padded = F.pad(torch.cat([before, own.unflatten(1, (-1, size))], 2), (0, 0, 0, RIGHT_TAPS))
        taps = torch.cat([self.conv1d.weight, self.conv_right_weight], -1)
        q, k, v = (x.unflatten(0, starts.shape) for x in self.heads(padded.flatten(0, 1), taps))

        # From here on: [batch, blocks, heads, rows, ...].
        faded = decay[sequence, :, starts - 1][..., None, :]
        history = (q @ keys[:, None].mT * faded) @ written[:, None] / math.sqrt(KEY_DIM)
        scores = self.bd_softmax_logit_scale[:, None, None] * (q @ k.mT)
        slot = self.bd_softmax_history_bias + self.bd_softmax_history_c * math.log(size / 32)
        weights = torch.cat([scores, slot[:, None, None].expand_as(scores[..., :1])], -1).softmax(-1)
        out = weights[..., :-1] @ v + weights[..., -1:] * history
        return out.transpose(1, 2).flatten(2, 3)


class TorchMlp(nn.Module):
    """One SwiGLU expert."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(HIDDEN, EXPERT_WIDTH), linear(HIDDEN, EXPERT_WIDTH)
        self.down_proj = linear(EXPERT_WIDTH, HIDDEN, 0.3)

    def forward(self, h: Tensor, weight: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h) * weight)


class TorchMoe(nn.Module):
    """The routed experts and the shared one."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.shared_expert_gate = linear(HIDDEN, EXPERTS, 0.3), linear(HIDDEN, 1, 0.3)
        self.experts, self.shared_expert = nn.ModuleList(TorchMlp() for _ in range(EXPERTS)), TorchMlp()

    def forward(self, h: Tensor, batch: DemoBatch, wanted: Tensor | slice) -> Tensor:
        scores = self.gate(h)
        scores = scores.masked_fill(outside_coreset(scores.detach(), batch), -math.inf)
        h, scores = h.flatten(0, 1)[wanted], scores.flatten(0, 1)[wanted]
        best, chosen = scores.topk(TOP_K)
        order, counts = (
            chosen.flatten().argsort(stable=True),
            chosen.flatten().bincount(minlength=EXPERTS).tolist(),
        )
        rows, weights = order // TOP_K, best.softmax(-1).view(-1, 1)[order]
        parts = zip(self.experts, h.index_select(0, rows).split(counts), weights.split(counts), strict=True)
        routed = torch.cat([expert(x, weight) for expert, x, weight in parts])
        return self.shared_expert(h, self.shared_expert_gate(h).sigmoid()).index_add(0, rows, routed)


def outside_coreset(scores: Tensor, batch: DemoBatch) -> Tensor:
    """For each row and expert, whether the row is in a block that does without the expert."""
    chances = scores[:, batch.rows :].unflatten(1, (batch.starts.shape[1], batch.size)).softmax(-1)
    mass = (chances * (chances >= chances.topk(TOP_K).values[..., -1:])).sum(2)
    mass = mass / mass.sum(-1, keepdim=True)
    ahead = (mass[..., None, :] * (mass[..., None, :] > mass[..., None])).sum(-1)
    return F.pad((ahead >= CORESET_TOP_P).repeat_interleave(batch.size, 1), (0, 0, batch.rows, 0))


class TorchLayer(nn.Module):
    """One decoder layer."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.mixer = "self_attn" if kind == "full_attention" else "linear_attn"
        self.add_module(self.mixer, TorchAttention() if kind == "full_attention" else TorchDeltaNet())
        self.input_layernorm, self.post_attention_layernorm, self.mlp = (
            TorchNorm(HIDDEN),
            TorchNorm(HIDDEN),
            TorchMoe(),
        )

    def forward(self, x: Tensor, batch: DemoBatch, wanted: Tensor | slice) -> Tensor:
        """[batch, rows, hidden] to [wanted rows, hidden]."""
        x = x + getattr(self, self.mixer)(self.input_layernorm(x), batch)
        return x.flatten(0, 1)[wanted] + self.mlp(self.post_attention_layernorm(x), batch, wanted)


class TorchModel(nn.Module):
    """The demo model. Its embedding, which is also the head, is the sum of a stem's vector and a form's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.stem_of, self.form_of = torch.tensor(vocabulary.stem_of), torch.tensor(vocabulary.form_of)
        self.stems = nn.Parameter(first_stems(vocabulary.stems))
        self.forms = nn.Parameter(0.15 * torch.randn(FORMS, HIDDEN))
        self.layers = nn.ModuleList(TorchLayer(kind) for kind in LAYERS)
        self.norm = TorchNorm(HIDDEN, 0.3)

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(self.stem_of[tokens], self.stems) + F.embedding(self.form_of[tokens], self.forms)

    def forward(self, batch: DemoBatch, wanted: Tensor) -> Tensor:
        """What the head reads, for the wanted rows of the flattened batch."""
        x = self.embed(batch.tokens)
        for layer in self.layers[:-1]:
            x = layer(x, batch, slice(None)).view_as(x)
        return self.norm(self.layers[-1](x, batch, wanted))

    def loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether its likeliest token is right."""
        stems, forms = hidden @ self.stems.T, hidden @ self.forms.T
        stem, form = self.stem_of[targets], self.form_of[targets]
        loss = F.cross_entropy(stems, stem, reduction="none") + F.cross_entropy(forms, form, reduction="none")
        return loss, (stems.argmax(-1) == stem) & (forms.argmax(-1) == form)


def first_stems(stems: list[str]) -> Tensor:
    """Random, but for a head start: the words to sort have their place in the alphabet, as waves."""
    vectors = 0.3 * torch.randn(len(stems), HIDDEN)
    for stem, place in places_in_order(stems).items():
        angles = place * math.pi * torch.tensor([1.0, 1, 1, 2, 2, 4, 4, 8, 8, 16])
        vectors[stem] *= 0.7
        vectors[stem, :24] = 0.6 * torch.cat([angles.cos(), angles.sin(), torch.ones(4)])
    return vectors
