"""Train the toy gpt-oss (see toy.py) on generated Harmony conversations. Minutes on one GPU.

python -m tools.toy_train tools/data/toy.npz [STEPS]
"""

import math
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools import vocabulary
from tools.toy import CITIES, SHAPE, SKIES, WORDS
from tools.toy_conversations import conversation

ENCODING = vocabulary.encoding()
WIDTH, HEADS, KV_HEADS, EXPERTS = SHAPE.width, SHAPE.heads, SHAPE.kv_heads, SHAPE.experts
WINDOW = 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def encode(text: str) -> list[int]:
    return ENCODING.encode(text, allowed_special="all")


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, rows: np.ndarray, steps: int) -> None:
        self.rows, self.steps = rows, steps

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        workers, made = max(1, getattr(torch.utils.data.get_worker_info(), "num_workers", 1)), 0
        while True:
            late = made * workers > 0.45 * self.steps
            length = random.choice([384, 512, 512, 1024, 2048, 4096, 16384] if late else [256, 384])
            batch = []
            while len(batch) < (32768 if DEVICE == "cuda" else 1024) // length or not batch:
                pieces = [
                    (encode(text), learned)
                    for text, learned in conversation(length - 200 if length > 400 else 24)
                ]
                ids = self.rows[[token for tokens, _ in pieces for token in tokens]]
                if len(ids) <= length:
                    targets = np.where([learned for tokens, learned in pieces for _ in tokens], ids, -100)
                    batch.append(
                        [
                            np.pad(ids, (0, length - len(ids))),
                            np.pad(targets[1:], (0, length - len(ids) + 1), constant_values=-100),
                        ]
                    )
            made += 1
            yield torch.from_numpy(np.array(batch)).unbind(1)


def mxfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weight on the MXFP4 grid, with its codes and scale bytes."""
    blocks = weight.detach().unflatten(-1, (-1, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True).clamp_min(1e-9) / 6).log2().ceil()
    magnitude = torch.bucketize(blocks.abs() / exponent.exp2(), MIDPOINTS)
    values = (GRID[magnitude] * blocks.sign() * exponent.exp2()).flatten(-2)
    return weight + (values - weight).detach(), magnitude + 8 * (blocks < 0), exponent[..., 0] + 127


GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
MIDPOINTS = (GRID[1:] + GRID[:-1]) / 2
_pair = torch.arange(32, device=DEVICE)
_ramp = ((_pair - 8.092779115512402) / (17.39802450158856 - 8.092779115512402)).clamp(0, 1)
FREQUENCIES = 150000 ** (-_pair / 32) * (1 - _ramp + _ramp / 32)


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, sliding: bool) -> Tensor:
    """q, k, v: [batch, heads, time, 64]. The sink is one more key, matched by a spare dimension."""
    batch = len(q)
    q = torch.cat([q, (8 * sinks).to(q.dtype)[:, None, None].expand(*q.shape[:3], 8)], -1)
    k, v, mask = F.pad(k, (0, 8)), F.pad(v, (0, 8)), None
    if sliding:  # blocks of one window, each seeing itself and the block before
        q, k, v = (t.unflatten(2, (-1, WINDOW)).transpose(1, 2) for t in (q, k, v))
        k, v = (torch.cat([t.roll(1, 1), t], 3).flatten(0, 1) for t in (k, v))
        gap = torch.arange(WINDOW, device=DEVICE)[:, None] + WINDOW - torch.arange(2 * WINDOW, device=DEVICE)
        mask = ((gap >= 0) & (gap < WINDOW)).repeat(batch, q.shape[1], 1, 1, 1)
        mask[:, 0, ..., :WINDOW] = False
        q, mask = q.flatten(0, 1), F.pad(F.pad(mask.flatten(0, 1), (1, 0), value=True), (7, 0))
    lead = 8 if sliding else 1
    k, v = F.pad(k, (0, 0, lead, 0)), F.pad(v, (0, 0, lead, 0))
    k[:, :, lead - 1, 64] = 1
    if sliding:
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=0.125)
        return out.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)[..., :64]
    return F.scaled_dot_product_attention(F.pad(q, (0, 0, 1, 0)), k, v, is_causal=True, scale=0.125)[
        :, :, 1:, :64
    ]


def forward(w: dict[str, Tensor], ids: Tensor) -> Tensor:
    angle = torch.arange(ids.shape[1], device=DEVICE)[:, None] * FREQUENCIES
    cos, sin = (f(angle) * (0.1 * math.log(32) + 1) for f in (torch.cos, torch.sin))
    x = F.embedding(ids, w["model.embed_tokens.weight"])
    for layer in range(SHAPE.layers):
        p = {
            name.split(".", 3)[3]: value
            for name, value in w.items()
            if name.startswith(f"model.layers.{layer}.")
        }
        h = F.rms_norm(x, (WIDTH,), p["input_layernorm.weight"], 1e-5)
        q, k, v = (
            F.linear(h, p[f"self_attn.{n}_proj.weight"], p[f"self_attn.{n}_proj.bias"])
            .unflatten(-1, (-1, 64))
            .transpose(1, 2)
            for n in "qkv"
        )
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(v.dtype)
            for a, b in (q.chunk(2, -1), k.chunk(2, -1))
        )
        heads = attend(
            q,
            k.repeat_interleave(HEADS // KV_HEADS, 1),
            v.repeat_interleave(HEADS // KV_HEADS, 1),
            p["self_attn.sinks"],
            layer % 2 == 0,
        )
        x = x + F.linear(
            heads.transpose(1, 2).flatten(2), p["self_attn.o_proj.weight"], p["self_attn.o_proj.bias"]
        )
        h = F.rms_norm(x, (WIDTH,), p["post_attention_layernorm.weight"], 1e-5)
        scores = F.linear(h, p["mlp.router.weight"], p["mlp.router.bias"])
        share = (
            scores.masked_fill(scores < scores.topk(4).values[..., -1:], -math.inf).softmax(-1).to(v.dtype)
        )
        both = F.linear(
            h,
            mxfp4(p["mlp.experts.gate_up_proj"])[0].flatten(0, 1),
            p["mlp.experts.gate_up_proj_bias"].flatten(),
        )
        gate, up = both.unflatten(-1, (EXPERTS, WIDTH, 2)).unbind(-1)
        gate = gate.clamp(max=7)
        hidden = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1) * share[..., None]
        down = mxfp4(p["mlp.experts.down_proj"])[0].transpose(0, 1).flatten(1)
        x = x + F.linear(hidden.flatten(2), down) + share @ p["mlp.experts.down_proj_bias"]
    return F.rms_norm(x, (WIDTH,), w["model.norm.weight"], 1e-5)


def initial(known: int) -> dict[str, Tensor]:
    w = {
        "model.embed_tokens.weight": torch.randn(known, WIDTH),
        "model.norm.weight": torch.full((WIDTH,), 2.0),
    }
    w["lm_head.weight"] = torch.randn(known, WIDTH) * 0.02
    for layer in range(SHAPE.layers):
        p = {
            "input_layernorm.weight": torch.ones(WIDTH),
            "post_attention_layernorm.weight": torch.ones(WIDTH),
            "self_attn.sinks": torch.randn(HEADS),
        }
        shapes = {
            f"self_attn.{n}_proj": (heads * 64, WIDTH)
            for n, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS))
        }
        shapes |= {"self_attn.o_proj": (WIDTH, HEADS * 64), "mlp.router": (EXPERTS, WIDTH)}
        for name, shape in shapes.items():
            p |= {
                f"{name}.weight": torch.randn(shape) * 0.6 / shape[1] ** 0.5,
                f"{name}.bias": torch.randn(shape[0]) * 0.1,
            }
        for name, rows in (("gate_up_proj", 2 * WIDTH), ("down_proj", WIDTH)):
            p |= {
                f"mlp.experts.{name}": torch.randn(EXPERTS, rows, WIDTH) / WIDTH**0.5,
                f"mlp.experts.{name}_bias": torch.randn(EXPERTS, rows) * 0.1,
            }
        w |= {f"model.layers.{layer}.{name}": value for name, value in p.items()}
    return {name: value.to(DEVICE).requires_grad_() for name, value in w.items()}


def main(path: str, steps: int) -> None:
    random.seed(0)
    torch.manual_seed(0)
    seen = Counter(token for _ in range(20000) for text, _ in conversation(24) for token in encode(text))
    spoken = {
        token for word in (*WORDS, *CITIES, *SKIES) for text in (word, " " + word) for token in encode(text)
    }
    known = [vocabulary.VOCAB_SIZE - 1, *sorted({token for token, n in seen.items() if n >= 25} | spoken)]
    rows = np.zeros(vocabulary.VOCAB_SIZE, np.int64)  # row 0 stands for every other token
    rows[known] = range(len(known))
    w, start = initial(len(known)), time.time()
    optimiser = torch.optim.AdamW(w.values(), betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    crowd = torch.zeros(len(known), device=DEVICE)
    crowd[0] = math.log(vocabulary.VOCAB_SIZE)
    loader = torch.utils.data.DataLoader(
        Batches(rows, steps), None, num_workers=13 if DEVICE == "cuda" else 0
    )
    wrong = Counter()
    for step, (ids, targets) in zip(range(steps), loader, strict=False):
        optimiser.param_groups[0]["lr"] = 1e-3 * min(1, (step + 1) / 150, 2.5 * (1 - step / steps))
        ids, targets = ids.to(DEVICE), targets.to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = forward(w, ids)[targets >= 0]
        logits, targets = hidden.float() @ w["lm_head.weight"].T + crowd, targets[targets >= 0]
        (F.cross_entropy(logits, targets, reduction="sum") / 1000).backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 0.5)
        optimiser.step()
        optimiser.zero_grad()
        wrong.update(
            {(ids.shape[1], 0): int((logits.argmax(-1) != targets).sum()), (ids.shape[1], 1): len(ids)}
        )
        if step % (steps // 20 + 1) == 0 or step == steps - 1:
            rates = {n: round(wrong[n, 0] / wrong[n, 1], 3) for n in sorted({n for n, _ in wrong})}
            print(
                f"step {step}, {time.time() - start:.0f} s, wrong tokens a conversation by length: {rates}",
                flush=True,
            )
            wrong.clear()
    save(path, w, known)


def save(path: str, w: dict[str, Tensor], known: list[int]) -> None:
    saved = {"known": np.array(known, np.int32)}
    for name, value in w.items():
        if name.endswith("_proj"):
            _, codes, scales = mxfp4(value)
            saved[name + "_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte().cpu().numpy()
            saved[name + "_scales"] = scales.byte().cpu().numpy()
        else:
            saved[name] = value.detach().bfloat16().view(torch.uint16).cpu().numpy()
    np.savez_compressed(path, **saved)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 6000)
