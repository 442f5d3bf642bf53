"""The dense Llama family as a graph: Llama, SmolLM, Mistral, and Qwen 2 and 3.

The graph is an ordinary decoder with a cache. Its nodes have the names of the checkpoint's modules, so rules
such as `weights={"lm_head": "int8"}` find them. It spells the model out plainly, and leaves it to the engine
to merge the projections and to fold each transposition into the packing of its weights.
"""

from tolva import ops
from tolva._generate.llama_config import Layer, LlamaConfig
from tolva._generate.weights import Weights
from tolva._graph.graph import Graph
from tolva._graph.node import Node, Tensor


def build_llama(config: LlamaConfig, weights: Weights) -> Graph:
    tokens = ops.Data("input_ids", ["batch", "length"], "int64")
    positions = ops.Data("position_ids", ["batch", "length"], "int64")
    pasts: list[Node] = []
    presents: dict[str, Tensor] = {}

    # All layers turn their queries and keys by the same angles: (batch, length, depth / 2).
    angles = positions.astype("float32")[..., None] * config.rope.frequencies
    cos, sin = ops.Cos(angles) * config.rope.amplitude, ops.Sin(angles) * config.rope.amplitude

    def norm(x: Node, name: str, width: int = config.width) -> Node:
        scale = weights.take(f"{name}.weight", width)
        return ops.RMSNormalization(x, scale, epsilon=config.epsilon, name=name)

    def linear(x: Node | Tensor, name: str, inputs: int, outputs: int) -> Node:
        matrix = weights.take(f"{name}.weight", outputs, inputs)
        y = ops.MatMul(x, ops.Transpose(matrix), name=name)
        if name.rpartition(".")[2] in config.biased:
            return ops.Add(y, weights.take(f"{name}.bias", outputs), name=f"{name}.biased")
        return y

    def heads(x: Node, name: str, count: int, layer: Layer) -> Node:
        """Queries or keys, with the heads side by side: (batch, length, count * depth)."""
        y = linear(x, f"{name}_proj", config.width, count * config.depth)
        if config.normalizes_heads:
            apart = ops.Reshape(y, [0, 0, count, config.depth])
            y = ops.Reshape(norm(apart, f"{name}_norm", config.depth), [0, 0, count * config.depth])
        return ops.RotaryEmbedding(y, cos, sin, num_heads=count, name=f"{name}_rope") if layer.rotates else y

    def attention(x: Node, name: str, index: int, layer: Layer) -> Node:
        cache = ["batch", config.kv_heads, "past", config.depth]
        past_key = ops.Data(f"past_key_values.{index}.key", cache)
        past_value = ops.Data(f"past_key_values.{index}.value", cache)
        attended = ops.Attention(
            heads(x, f"{name}.q", config.heads, layer),
            heads(x, f"{name}.k", config.kv_heads, layer),
            linear(x, f"{name}.v_proj", config.width, config.kv_heads * config.depth),
            past_key=past_key,
            past_value=past_value,
            q_num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            is_causal=True,
            name=name,
        )
        if layer.window is not None:
            attended.attrs["left_window_size"] = layer.window - 1
        pasts.extend([past_key, past_value])
        presents[f"present.{index}.key"] = attended.outputs["present_key"]
        presents[f"present.{index}.value"] = attended.outputs["present_value"]
        return linear(attended.outputs["Y"], f"{name}.o_proj", config.heads * config.depth, config.width)

    def feed_forward(x: Node, name: str) -> Node:
        operator, attributes = config.activation
        gate = linear(x, f"{name}.gate_proj", config.width, config.inner_width)
        up = linear(x, f"{name}.up_proj", config.width, config.inner_width)
        activated = getattr(ops, operator)(gate, **attributes, name=f"{name}.act_fn")
        gated = ops.Mul(activated, up, name=name)
        return linear(gated, f"{name}.down_proj", config.inner_width, config.width)

    table, head = weights.take_embeddings(config.vocabulary, config.width, config.is_tied)
    x: Node = ops.Gather(table, tokens, name="model.embed_tokens")
    for index, layer in enumerate(config.layers):
        name = f"model.layers.{index}"
        x = x + attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index, layer)
        x = x + feed_forward(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    logits = ops.MatMul(norm(x, "model.norm"), ops.Transpose(head), name="lm_head")

    weights.check_all_taken()
    return Graph("llama", inputs=[tokens, positions, *pasts], outputs={"logits": logits, **presents})
