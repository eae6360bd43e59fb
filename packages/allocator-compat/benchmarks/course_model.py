"""The language model of the cs336-* snapshots, in plain torch operators.

Its dimensions come from the recorded sizes, in float32: 96 blocks of 4 MiB are four
1024 x 1024 matrices in each of 24 layers, 72 of 16 MiB are three of 1024 x 4096, two of
40,960,000 bytes are a vocabulary of 10,000, and at context 128 an activation of 2 MiB is a batch
of 4 and attention scores of 4 MiB are 16 heads.

The functions are cut where the course's are, since that decides when temporaries die.
"""

import math

import torch
from torch import nn

WIDTH, HIDDEN, LAYERS, HEADS, VOCABULARY, BATCH = 1024, 4096, 24, 16, 10_000, 4
CASES = {
    "cs336-infer128": (128, False),
    "cs336-infer256": (256, False),
    "cs336-infer1024": (1024, False),
    "cs336-train128": (128, True),
    "cs336-train256": (256, True),
}


def weight(*shape):
    return nn.Parameter(torch.empty(*shape))


def project(x, matrix):
    return torch.einsum("...i,oi->...o", x, matrix)


def norm(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


def rotate(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat([cos * even - sin * odd, sin * even + cos * odd], dim=-1)


def softmax(x):
    shifted = x - x.max(-1, keepdim=True).values
    exponentials = shifted.exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def attention(q, k, v, mask):
    scores = torch.einsum("...qd,...kd->...qk", q, k) / math.sqrt(q.shape[-1])
    scores = torch.where(mask, scores, -math.inf)
    weights = softmax(scores)
    return torch.einsum("...qk,...kd->...qd", weights, v)


def cross_entropy(logits, targets):
    shifted = logits - logits.max(-1, keepdim=True).values
    losses = -(shifted - shifted.exp().sum(-1, keepdim=True).log())
    return losses.gather(-1, targets.unsqueeze(-1)).mean()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (weight(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.down = weight(HIDDEN, WIDTH), weight(WIDTH, HIDDEN)
        self.up = weight(HIDDEN, WIDTH)
        self.gain1, self.gain2 = weight(WIDTH), weight(WIDTH)

    def attend(self, x, cos, sin):
        q, k, v = (
            project(x, matrix).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for matrix in (self.q, self.k, self.v)
        )
        q = rotate(q, cos, sin)
        k = rotate(k, cos, sin)
        positions = torch.arange(x.shape[1])
        mask = positions[:, None] >= positions
        mixed = attention(q, k, v, mask)
        mixed = mixed.transpose(1, 2).flatten(2)
        return project(mixed, self.out)

    def feed(self, x):
        gate = project(x, self.gate)
        gate = gate * gate.sigmoid()
        return project(gate * project(x, self.up), self.down)

    def forward(self, x, cos, sin):
        attended = self.attend(norm(x, self.gain1), cos, sin)
        middle = x + attended
        fed = self.feed(norm(middle, self.gain2))
        return middle + fed


class Model(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.embedding = weight(VOCABULARY, WIDTH)
        self.angles = torch.empty(2, context, WIDTH // HEADS // 2)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.gain, self.head = weight(WIDTH), weight(VOCABULARY, WIDTH)

    def forward(self, tokens, keeps_embedding):
        x = self.embedding[tokens]
        _kept = x if keeps_embedding else None
        for layer in self.layers:
            x = layer(x, *self.angles)
        return project(norm(x, self.gain), self.head)


@torch.no_grad()
def adamw(parameters, state):
    """As the course has it written: out of place, one parameter at a time."""
    for parameter in parameters:
        mean, square = state.get(parameter) or [torch.zeros_like(parameter) for _ in range(2)]
        mean = 0.9 * mean + 0.1 * parameter.grad
        square = 0.999 * square + 0.001 * parameter.grad.square()
        parameter -= 1e-3 * mean / (square.sqrt() + 1e-8)
        parameter -= 1e-5 * parameter
        state[parameter] = mean, square


def job(context, training, keeps_embedding=False):
    """Build the model and run two steps, so that the second has the optimizer's state.

    The recorded program keeps the embedding's output until the forward pass ends. That shows in
    the order of its frees and not in its sizes, so it is off unless asked for.
    """
    with torch.device("meta"):
        model, state = Model(context), {}
        tokens = torch.zeros(BATCH, context, dtype=torch.long)
        for _ in range(2):
            if training:
                model.zero_grad()
                cross_entropy(model(tokens, keeps_embedding), tokens).backward()
                adamw(model.parameters(), state)
            else:
                with torch.no_grad():
                    model(tokens, keeps_embedding)
