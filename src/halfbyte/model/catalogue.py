"""Finding a checkpoint's tensors under whichever names its publisher used."""

import numpy as np

from halfbyte.errors import ModelError
from halfbyte.formats.checkpoint import Checkpoint
from halfbyte.formats.stored import Stored

# Names in GGUF (llama.cpp's, then Ollama's), in transformers, and in OpenAI's original/.
_LAYER_PREFIXES = ("blk.{}.", "model.layers.{}.", "block.{}.")
_NAMES = {
    "embedding": ("token_embd", "model.embed_tokens", "embedding"),
    "head": ("output", "lm_head", "unembedding"),
    "head_norm": ("output_norm", "model.norm", "norm"),
    "attention_norm": ("attn_norm", "input_layernorm", "attn.norm"),
    "q": ("attn_q", "self_attn.q_proj"),
    "k": ("attn_k", "self_attn.k_proj"),
    "v": ("attn_v", "self_attn.v_proj"),
    "qkv": ("attn_qkv", "attn.qkv"),
    "out": ("attn_output", "attn_out", "self_attn.o_proj", "attn.out"),
    "sinks": ("attn_sinks", "self_attn.sinks", "attn.sinks"),
    "router_norm": ("post_attention_norm", "ffn_norm", "post_attention_layernorm", "mlp.norm"),
    "router": (
        "ffn_gate_inp",
        "mlp.router",
        "block_sparse_moe.router.layer",
        "block_sparse_moe.router",
        "mlp.gate",
    ),
    "gate": ("ffn_gate_exps",),
    "up": ("ffn_up_exps",),
    "gate_up": (
        "ffn_gate_up_exps",
        "mlp.experts.gate_up_proj",
        "block_sparse_moe.input_linear",
        "block_sparse_moe.experts.gate_up_proj",
        "mlp.mlp1",
    ),
    "down": (
        "ffn_down_exps",
        "mlp.experts.down_proj",
        "block_sparse_moe.output_linear",
        "block_sparse_moe.experts.down_proj",
        "mlp.mlp2",
    ),
}
_WEIGHT = (".weight", "", ".scale", "_blocks", "_weight.blocks", "_weight")
_BIAS = (".bias", "_bias")


class Catalogue:
    """Hands out tensors by role, checks their shapes, and notices any that are left over."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path, self._tensors = checkpoint.path, checkpoint.tensors
        self._unused = set(self._tensors)
        if any(".gate_up_projs." in name for name in self._tensors):
            raise ModelError(
                f"{self._path} keeps each expert as a module of its own, as some training tools do: "
                "save it merged, in BF16 or MXFP4"
            )

    def find(self, role: str, layer: int | None = None, bias: bool = False) -> Stored | None:
        for prefix in [""] if layer is None else [prefix.format(layer) for prefix in _LAYER_PREFIXES]:
            for name in _NAMES[role]:
                for suffix in _BIAS if bias else _WEIGHT:
                    if tensor := self._tensors.get(prefix + name + suffix):
                        return tensor
        return None

    def require(self, role: str, layer: int | None = None, bias: bool = False) -> Stored:
        tensor = self.find(role, layer, bias)
        if tensor is None:
            where = "" if layer is None else f" of layer {layer}"
            raise ModelError(f"{self._path} lacks the {role} {'bias' if bias else 'weights'}{where}")
        return tensor

    def take(self, role: str, layer: int | None, *shape: int, bias: bool = False) -> Stored:
        tensor = self.require(role, layer, bias)
        if tensor.shape != shape:
            raise ModelError(
                f"{self._path} does not match its own settings: "
                f"{tensor.name} has the shape {list(tensor.shape)}, not {list(shape)}"
            )
        self._unused.discard(tensor.name)
        return tensor

    def floats(self, role: str, layer: int | None, *shape: int, bias: bool = False) -> np.ndarray:
        """A norm, a bias or the sinks: small enough to read at once."""
        tensor = self.take(role, layer, *shape, bias=bias)
        if tensor.type.values > 1:
            raise ModelError(f"{self._path} stores {tensor.name} as {tensor.type.name}, not as floats")
        values = tensor.floats()
        if not np.isfinite(values).all():
            raise tensor.file.corrupt(f"{tensor.name} holds a value that is not finite")
        return values

    def finish(self) -> None:
        """A tensor that we have no use for belongs to arithmetic that we would leave out."""
        if self._unused:
            raise ModelError(
                f"{self._path} has weights that halfbyte cannot use, such as {min(self._unused)!r:.80}"
            )
