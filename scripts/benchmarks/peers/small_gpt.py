"""transformer_shakespeare.gin in eager PyTorch, from the text to the last checkpoint."""

import json
import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, LENGTH, BATCH, STEPS, VOCAB = 128, 4, 4, 64, 12, 2000, 96


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, False)
        )
        self.output = nn.Linear(WIDTH, WIDTH, False)
        up, down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), up, nn.GELU(), down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.mix(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(y.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


torch.manual_seed(int(sys.argv[3]))
device = "cuda" if torch.cuda.is_available() else "cpu"
text = Path(sys.argv[1]).read_text()
numbers = {character: min(n, VOCAB - 1) for n, character in enumerate(sorted(set(text)))}
train, held_out = torch.tensor([numbers[c] for c in text], device=device).tensor_split(
    [len(text) * 9 // 10]
)
table, positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
stack = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
model = nn.ModuleList([table, positions, stack]).to(device)
matrices, vectors = ([x for x in model.parameters() if x.ndim == n] for n in (2, 1))
for matrix in matrices:
    nn.init.normal_(matrix, std=0.02)
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
adam = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
schedule = torch.optim.lr_scheduler.LambdaLR(
    adam,
    lambda n: min(1, (n + 1) / 100) * (0.55 + 0.45 * math.cos(math.pi * max(0, n - 99) / STEPS)),
)


def loss_of(windows: torch.Tensor) -> torch.Tensor:
    logits = stack(table(windows[:, :-1]) + positions.weight) @ table.weight.T
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


for step in range(1, STEPS + 1):
    starts = torch.randint(len(train) - LENGTH, (BATCH, 1))
    adam.zero_grad()
    loss_of(train[starts + torch.arange(LENGTH + 1)]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    adam.step()
    schedule.step()
    if step % 500 == 0:
        with torch.no_grad():
            losses = [loss_of(x) for x in held_out.unfold(0, LENGTH + 1, LENGTH).split(BATCH)]
        torch.save([model.state_dict(), adam.state_dict()], Path(sys.argv[2], "checkpoint.pt"))
print(json.dumps({"loss": torch.stack(losses).mean().item()}))
