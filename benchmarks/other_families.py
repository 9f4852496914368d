"""Build models of families that the zoo lacks, for `accuracy.py` to be run on. Weights are random."""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers as hf
from models import Entry, Size
from models.exported import Architecture, _perturb, _Positional
from onnxruntime import quantization
from onnxruntime.transformers import optimizer
from torch import nn


class UNet(nn.Module):
    """Transposed convolutions with batch norms, or else bilinear resizing with group norms."""

    def __init__(self, transposed: bool) -> None:
        super().__init__()
        widths = [24, 48, 96, 192] if transposed else [32, 64, 128, 256]

        def block(inputs: int, outputs: int) -> nn.Module:
            rest = (
                (nn.BatchNorm2d(outputs), nn.ReLU()) if transposed else (nn.GroupNorm(8, outputs), nn.SiLU())
            )
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), *rest)

        self.down = nn.ModuleList(block(*pair) for pair in pairwise([3, *widths]))
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(width, width, 2, 2)
            if transposed
            else nn.Upsample(scale_factor=2, mode="bilinear")
            for width in widths[:0:-1]
        )
        self.join = nn.ModuleList(block(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for down in self.down:
            skips.append(x := down(nn.functional.max_pool2d(x, 2) if skips else x))
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            x = join(torch.cat([up(x), skip], 1))
        return self.head(x)


def _plain(model: nn.Module, axes: tuple, *sizes: dict) -> Architecture:
    def call(model, x):
        y = model(x)
        return [y if isinstance(y, torch.Tensor) else y[0]]

    return Architecture(model, call, {"x": axes}, ["y"], sizes or [{}])


def _mlp(*widths: int) -> nn.Module:
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


def architectures() -> Iterator[tuple[str, Architecture]]:
    image, one, labels = ("b", 3, 224, 224), {"b": 1}, {"num_labels": 1000}
    config = hf.MobileNetV2Config(tf_padding=False, **labels)
    yield "mobilenet2", _plain(hf.MobileNetV2ForImageClassification(config), image, one, {"b": 3})
    config = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, **labels)
    yield "efficientnet", _plain(hf.EfficientNetForImageClassification(config), image, one)
    config = hf.RegNetConfig(depths=[1, 2, 3, 1], **labels)
    yield "regnet", _plain(hf.RegNetForImageClassification(config), image, one)
    config = hf.ResNetConfig(depths=[2] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512], **labels)
    yield "resnet18", _plain(hf.ResNetForImageClassification(config), image, one)
    for name in "unet-t", "unet-r":
        yield name, _plain(UNet(name == "unet-t"), (1, 3, "h", "w"), {"h": 64, "w": 96}, {"h": 128, "w": 128})
    backbone = hf.ResNetConfig(depths=[1] * 4, out_features=["stage4"])
    config = hf.DetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2)
    yield "detr", _plain(hf.DetrForObjectDetection(config), (1, 3, 256, 320))
    config = hf.SegformerConfig(num_labels=20)
    yield "segformer", _plain(hf.SegformerForSemanticSegmentation(config), (1, 3, 256, 256))
    yield (
        "wav2vec2",
        _plain(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(num_hidden_layers=2)), (1, "n"), {"n": 16000}),
    )
    sequences = {"b": 16, "s": 50}, {"b": 1, "s": 100}
    yield "gru", _plain(nn.GRU(128, 256, 2, batch_first=True), ("b", "s", 128), *sequences)
    yield "mlp-small", _plain(_mlp(784, 512, 256, 10), ("b", 784), one, {"b": 64})
    yield "mlp-big", _plain(_mlp(1024, 2048, 2048, 1024, 100), ("b", 1024), one, {"b": 16})
    config = hf.T5Config(vocab_size=8192, num_layers=2, use_cache=False, decoder_start_token_id=0)
    t5 = Architecture(
        hf.T5ForConditionalGeneration(config),
        lambda model, source, target: [model(source, decoder_input_ids=target).logits],
        {"input_ids": ("b", "s"), "decoder_ids": ("b", "t")},
        ["logits"],
        [{"b": 1, "s": 24, "t": 4}, {"b": 2, "s": 96, "t": 32}],
    )
    yield "t5", t5


def export(architecture: Architecture, path: Path) -> None:
    inputs = architecture.inputs
    shapes = [
        {name: [dims.get(a, a) for a in axes] for name, axes in inputs.items()} for dims in architecture.sizes
    ]
    example = [torch.ones(s, dtype=torch.int64 if "_ids" in name else None) for name, s in shapes[-1].items()]
    dynamic = {
        name: {i: a for i, a in enumerate(axes) if isinstance(a, str)} for name, axes in inputs.items()
    }
    _perturb(architecture.model)
    model = _Positional(architecture).eval()
    torch.onnx.export(
        model,
        tuple(example),
        path,
        input_names=list(inputs),
        opset_version=17,
        dynamo=False,
        dynamic_axes=dynamic,
    )
    Entry(path, f"other {path.stem}", True, [Size(shapes=each) for each in shapes]).write_description()


class _OneImage(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._images = iter([{"x": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}])

    def get_next(self) -> dict | None:
        return next(self._images, None)


def derive(folder: Path, minilm: Path) -> None:
    """What ONNX Runtime's own tools make of float32 models."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    kinds = quantization.QuantType
    for name, activations in ("resnet18", kinds.QUInt8), ("mobilenet2", kinds.QInt8):
        paths = folder / f"{name}.onnx", folder / f"{name}-int8.onnx"
        quantization.quantize_static(
            *paths, _OneImage(), activation_type=activations, weight_type=kinds.QInt8
        )
    quantization.quantize_dynamic(
        folder / "regnet.onnx", folder / "regnet-dynamic.onnx", weight_type=kinds.QUInt8
    )
    optimizer.optimize_model(str(minilm), "bert", opt_level=0).save_model_to_file(
        str(folder / "minilm-fused.onnx")
    )
    packing = MatMulNBitsQuantizer(onnx.load(minilm), block_size=32, is_symmetric=True, accuracy_level=4)
    packing.process()
    onnx.save(packing.model.model, folder / "minilm-4bit.onnx")
    for path in folder.glob("*.onnx"):
        if not path.with_suffix(".json").exists():
            dims = {"sequence_length": 96} if "minilm" in path.stem else {}
            Entry(path, f"other {path.stem}", True, [Size(dims)]).write_description()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, metavar="ZOO_DIR", help="the built zoo, whose MiniLM is converted")
    parser.add_argument("folder", type=Path, metavar="DATA_DIR")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, architecture in architectures():
        export(architecture, arguments.folder / f"{name}.onnx")
    derive(arguments.folder, arguments.zoo / "minilm.onnx")


if __name__ == "__main__":
    main()
