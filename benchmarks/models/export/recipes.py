"""How each family of models is loaded and called for export."""

import dataclasses
from collections.abc import Callable

import torch

from benchmarks.models import samples
from benchmarks.models.export import networks

CALIBRATION_IMAGES = 16


@dataclasses.dataclass
class Export:
    model: torch.nn.Module
    call: Callable  # call(model, *inputs) gives the outputs.
    inputs: dict[str, torch.Tensor]
    outputs: list[str]
    free_axes: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)


def classifier(model: torch.nn.Module) -> Export:
    inputs = {"input": torch.zeros(1, 3, 224, 224)}
    free_axes = {"input": {0: "batch"}, "logits": {0: "batch"}}
    return Export(model, lambda model, image: model(image), inputs, ["logits"], free_axes)


def timm_trained(name: str) -> Export:
    import timm

    return classifier(timm.create_model(name, pretrained=True))


def timm_seeded(name: str) -> Export:
    """Random weights, with batch norms that have seen real images: otherwise the outputs vanish."""
    import timm

    model = timm.create_model(name).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # Keep the plain average of what is seen.
            module.weight.uniform_(0.5, 1)
            module.bias.uniform_(0, 1)
    model(torch.from_numpy(samples.photographs(CALIBRATION_IMAGES)))
    return classifier(model)


def network(described: str) -> Export:
    """A network of `networks.py` for one shape, as in "unet@1x3x200x264"."""
    name, _, sizes = described.partition("@")
    shape = [int(size) for size in sizes.split("x")]
    return Export(
        networks.seeded(name, shape), lambda model, x: model(x), {"input": torch.zeros(shape)}, ["output"]
    )


def vit(name: str) -> Export:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained(name)
    inputs = {"input": torch.zeros(1, 3, 224, 224)}
    return Export(model, lambda model, image: model(image).logits, inputs, ["logits"])


def detr(name: str) -> Export:
    from transformers import DetrForObjectDetection

    def call(model, image):
        result = model(image)
        return result.logits, result.pred_boxes

    model = DetrForObjectDetection.from_pretrained(name)
    inputs = {"input": torch.zeros(1, 3, 224, 288)}
    return Export(model, call, inputs, ["logits", "boxes"], {"input": {2: "height", 3: "width"}})


def whisper_encoder(name: str) -> Export:
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained(name).encoder
    inputs = {"input_features": torch.zeros(1, 80, 3000)}
    return Export(model, lambda model, features: model(features)[0], inputs, ["last_hidden_state"])


def whisper_decoder(name: str) -> Export:
    from transformers import WhisperForConditionalGeneration

    def call(model, ids, heard):
        mask = torch.ones_like(ids)  # Without one, the model uses an operator that TorchScript cannot export.
        result = model.model.decoder(ids, attention_mask=mask, encoder_hidden_states=heard, use_cache=False)
        return model.proj_out(result[0])

    model = WhisperForConditionalGeneration.from_pretrained(name)
    inputs = {
        "input_ids": torch.ones(2, 5, dtype=torch.int64),
        "encoder_hidden_states": torch.zeros(2, model.config.max_source_positions, model.config.d_model),
    }
    free_axes = {"input_ids": {0: "batch", 1: "length"}, "encoder_hidden_states": {0: "batch"}}
    return Export(model, call, inputs, ["logits"], free_axes)


def text_encoder(described: str) -> Export:
    """The encoder of a text model, with "eager" or "sdpa" attention, as in "google/flan-t5-small@eager"."""
    from transformers import AutoModel

    name, _, attention = described.partition("@")
    model = AutoModel.from_pretrained(name, attn_implementation=attention)
    model = model.encoder if model.config.is_encoder_decoder else model
    inputs = {name: torch.ones(2, 5, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    free_axes = {name: {0: "batch", 1: "length"} for name in inputs}
    return Export(
        model, lambda model, ids, mask: model(ids, attention_mask=mask)[0], inputs, ["hidden"], free_axes
    )


def signal_encoder(described: str) -> Export:
    """An encoder of images or sound for one shape, as in "facebook/dinov2-small@1x3x224x224"."""
    from transformers import AutoModel

    name, _, sizes = described.partition("@")
    inputs = {"input": torch.zeros([int(size) for size in sizes.split("x")])}
    return Export(AutoModel.from_pretrained(name), lambda model, x: model(x)[0], inputs, ["hidden"])


def call_decoder(model, ids, mask, positions, *past):
    from transformers import DynamicCache

    cache = DynamicCache()
    for index in range(len(past) // 2):
        # An update with nothing makes the layer; filling it by an update would export a needless Concat.
        cache.update(past[2 * index][:, :, :0], past[2 * index + 1][:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = past[2 * index : 2 * index + 2]
    result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
    return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def decoder(name: str) -> Export:
    """A language model with a KV cache, for any batch and lengths, under the customary names."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads
    batch, length, past = 2, 3, 5  # All different, and above one, so that the trace confuses none.
    inputs = {
        "input_ids": torch.ones(batch, length, dtype=torch.int64),
        "attention_mask": torch.ones(batch, past + length, dtype=torch.int64),
        "position_ids": torch.arange(past, past + length).repeat(batch, 1),
    }
    outputs = ["logits"]
    free_axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids", "logits")}
    free_axes["attention_mask"] = {0: "batch", 1: "total_length"}
    for layer in range(config.num_hidden_layers):
        for part in (f"{layer}.key", f"{layer}.value"):
            inputs[f"past_key_values.{part}"] = torch.zeros(batch, heads, past, head_size)
            outputs.append(f"present.{part}")
            free_axes[f"past_key_values.{part}"] = {0: "batch", 2: "past_length"}
            free_axes[f"present.{part}"] = {0: "batch", 2: "total_length"}
    return Export(model, call_decoder, inputs, outputs, free_axes)


RECIPES = {
    recipe.__name__: recipe
    for recipe in (
        timm_trained,
        timm_seeded,
        network,
        vit,
        detr,
        whisper_encoder,
        whisper_decoder,
        text_encoder,
        signal_encoder,
        decoder,
    )
}
