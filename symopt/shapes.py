"""The parameter shapes of real models, under the names that their PyTorch checkpoints use."""

from collections.abc import Callable

Shapes = dict[str, tuple[int, ...]]


def gpt2() -> Shapes:
    """GPT-2 small, whose output layer shares the token embedding."""
    width = 768
    shapes: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    weights: Shapes = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for block in range(12):
        for layer, shape in weights.items():
            shapes |= {f"h.{block}.{layer}.weight": shape, f"h.{block}.{layer}.bias": shape[-1:]}
    return shapes | _normalization("ln_f", width)


def resnet50() -> Shapes:
    shapes: Shapes = {"conv1.weight": (64, 3, 7, 7), **_normalization("bn1", 64)}
    channels = 64
    for layer, blocks in enumerate((3, 4, 6, 3), 1):
        narrow = 32 << layer
        wide = 4 * narrow
        for block in range(blocks):
            prefix = f"layer{layer}.{block}"
            filters = [(narrow, channels, 1, 1), (narrow, narrow, 3, 3), (wide, narrow, 1, 1)]
            for number, shape in enumerate(filters, 1):
                shapes[f"{prefix}.conv{number}.weight"] = shape
                shapes |= _normalization(f"{prefix}.bn{number}", shape[0])
            if block == 0:
                shapes[f"{prefix}.downsample.0.weight"] = (wide, channels, 1, 1)
                shapes |= _normalization(f"{prefix}.downsample.1", wide)
            channels = wide
    return shapes | {"fc.weight": (1000, channels), "fc.bias": (1000,)}


def _normalization(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


MODELS: dict[str, Callable[[], Shapes]] = {"gpt2": gpt2, "resnet50": resnet50}
