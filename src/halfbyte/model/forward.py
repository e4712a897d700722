"""The forward pass.

It never reads a value, so a back end can record it once and replay it for any step: what varies
lives in a `Step` that the back end holds at a fixed address.
"""

from typing import Protocol, TypeVar

from halfbyte.model.weights import Attention, Experts, Matrix, Normed, Weights

Buffer = TypeVar("Buffer")


class Ops(Protocol[Buffer]):
    """What a back end provides. A buffer is its own handle on a value for each token of the step."""

    def embed(self, embedding: Matrix) -> Buffer:
        """The float32 residual: each token's row, times `embedding_scale`."""

    def qkv(self, x: Buffer, attention: Attention) -> Buffer:
        """Norm, project and rotate. Keys and values go to the cache; the queries are returned."""

    def attend(self, queries: Buffer, attention: Attention) -> Buffer:
        """Causal attention over the cache, with the layer's window and sinks."""

    def project(self, heads: Buffer, attention: Attention) -> Buffer:
        """The attention output matrix."""

    def route(self, x: Buffer, router: Normed) -> Buffer:
        """The normed residual, the experts with the highest scores, and a softmax over those scores."""

    def experts(self, routed: Buffer, experts: Experts) -> Buffer:
        """The chosen experts' outputs, weighted and summed."""

    def accumulate(self, x: Buffer, delta: Buffer) -> Buffer:
        """`x + residual_scale * delta`."""

    def logits(self, x: Buffer, head: Normed) -> Buffer:
        """Norm and head, times `logit_scale`, for the step's output rows only."""


def forward(ops: Ops[Buffer], model: Weights) -> Buffer:
    x = ops.embed(model.embedding)
    for layer in model.layers:
        queries = ops.qkv(x, layer.attention)
        heads = ops.attend(queries, layer.attention)
        x = ops.accumulate(x, ops.project(heads, layer.attention))
        routed = ops.route(x, layer.router)
        x = ops.accumulate(x, ops.experts(routed, layer.experts))
    return ops.logits(x, model.head)
