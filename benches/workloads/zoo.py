"""Real architectures at a small size, with seeded weights. `MODELS` maps a name to its builder and its samples."""

from collections.abc import Callable

import numpy as np
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from skimage import data as photographs
from torch import nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

SAMPLES = 6
Build = Callable[[], nn.Module]
Samples = Callable[[], list[np.ndarray]]


def crops(size: int, count: int = SAMPLES, seed: int = 0) -> list[np.ndarray]:
    """Normalised crops of the photographs that scikit-image ships."""
    random, made = np.random.default_rng(seed), []
    photos = [
        Image.fromarray(load())
        for load in (photographs.chelsea, photographs.coffee, photographs.astronaut, photographs.rocket)
    ]
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * random.uniform(0.6, 1))
        left, top = (random.integers(length - side + 1) for length in photo.size)
        unit = (
            np.float32(photo.crop((left, top, left + side, top + side)).resize((size, size), Image.Resampling.BICUBIC))
            / 255
        )
        normal = (unit - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
        made.append(np.ascontiguousarray(normal.transpose(2, 0, 1)[None]))
    return made


def tokens(length: int = 24, padded: bool = False) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    ends = random.integers(8, length, SAMPLES) if padded else [length] * SAMPLES
    return [np.where(np.arange(length) < end, random.integers(1, 200, length), 0)[None] for end in ends]


def waves(length: int) -> list[np.ndarray]:
    random, time = np.random.default_rng(0), np.arange(length) / 16000
    voices = [
        sum(np.sin(2 * np.pi * pitch * k * time) / k for k in range(1, 20))
        for pitch in random.uniform(100, 220, SAMPLES)
    ]
    return [np.float32(0.1 * voice * np.sin(20 * time) + 0.002 * random.normal(size=length))[None] for voice in voices]


class Called(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, x)


def block(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
    )


class Detector(nn.Module):
    """An anchor-free head, with boxes in pixels and scores in one output."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, 3, 2), block(8, 16, 3, 2), block(16, 32, 3, 2))
        self.pyramid = block(96, 32, 1)
        self.sides = nn.Sequential(block(32, 32), nn.Conv2d(32, 64, 1))
        self.scores = nn.Sequential(block(32, 32), nn.Conv2d(32, 8, 1))
        self.register_buffer("bins", torch.arange(16.0).view(1, 1, 16, 1))
        self.register_buffer(
            "centres", torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0)).T[None].contiguous() + 0.5
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        pooled = F.max_pool2d(x, 5, 1, 2)
        x = self.pyramid(torch.cat([x, pooled, F.max_pool2d(pooled, 5, 1, 2)], 1))
        before, after = (self.sides(x).view(1, 4, 16, -1).softmax(2) * self.bins).sum(2).chunk(2, 1)
        boxes = torch.cat([self.centres - before, self.centres + after], 1) * 8
        return torch.cat([boxes, self.scores(x).flatten(2).sigmoid()], 1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.middle, self.bottom, self.merge = block(3, 8), block(8, 16), block(16, 32), block(32, 16)
        self.up, self.head = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(24, 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        merged = self.merge(torch.cat([self.up(self.bottom(F.max_pool2d(middle, 2))), middle], 1))
        return self.head(torch.cat([F.interpolate(merged, scale_factor=2.0, mode="bilinear"), top], 1))


def classifier(name: str, **options: object) -> tuple[Build, Samples]:
    return lambda: timm.create_model(name, num_classes=200, **options), lambda: crops(64)


def language_model(config: type, **options: object) -> tuple[Build, Samples]:
    def build() -> nn.Module:
        sizes = {"vocab_size": 200, "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
        special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        own = config(initializer_range=0.1, **sizes | heads | special | options)
        model = hf.AutoModelForCausalLM.from_config(own, attn_implementation="eager")
        return Called(model, lambda model, x: model(x, use_cache=False).logits)

    return build, tokens


def bert() -> nn.Module:
    config = hf.BertConfig(
        vocab_size=200,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=96,
        initializer_range=0.1,
    )
    return Called(hf.BertModel(config), lambda model, x: model(x, attention_mask=x != 0).last_hidden_state)


def detr() -> nn.Module:
    backbone = hf.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[1] * 4, layer_type="basic", out_features=["stage4"]
    )
    config = hf.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        num_queries=10,
        num_labels=20,
        init_std=0.15,
    )
    return Called(hf.DetrForObjectDetection(config), lambda model, x: model(x).logits)


def wav2vec2() -> nn.Module:
    config = hf.Wav2Vec2Config(
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=96,
        conv_dim=(32,) * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        initializer_range=0.1,
    )
    return Called(hf.Wav2Vec2ForCTC(config), lambda model, x: model(x).logits)


def whisper_encoder() -> nn.Module:
    config = hf.WhisperConfig(
        d_model=48,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=96,
        num_mel_bins=16,
        max_source_positions=24,
        init_std=0.1,
    )
    return Called(WhisperEncoder(config), lambda model, x: model(x).last_hidden_state)


def spectra() -> list[np.ndarray]:
    return [np.ascontiguousarray(crop[:, 0, :16]) for crop in crops(48)]


def segformer() -> nn.Module:
    config = hf.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=32, num_labels=10, initializer_range=0.1
    )
    return Called(hf.SegformerForSemanticSegmentation(config), lambda model, x: model(x).logits)


class Restorer(nn.Module):
    """Reflected padding, instance and group norms, a PReLU, a scaled residual and a pixel shuffle."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(3, 16, 3), nn.InstanceNorm2d(16, affine=True), nn.PReLU(16)
        )
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.LeakyReLU(0.2), nn.Conv2d(16, 16, 3, padding=1)
        )
        self.tail = nn.Sequential(nn.Conv2d(16, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.head(x)
        return self.tail(x + self.body(x) * 0.2)


MODELS: dict[str, tuple[Build, Samples]] = {
    "detector": (Detector, lambda: crops(96)),
    "unet": (UNet, lambda: crops(64)),
    "mobilenet-v2": classifier("mobilenetv2_035"),
    "efficientnet": classifier("test_efficientnet"),
    "convnext": classifier("convnextv2_atto", depths=(1, 1, 2, 1), dims=(16, 32, 48, 64)),
    "deit": classifier("deit_tiny_distilled_patch16_224", img_size=64, depth=2),
    "detr": (detr, lambda: crops(96)),
    "wav2vec2": (wav2vec2, lambda: waves(4000)),
    "bert": (bert, lambda: tokens(padded=True)),
    "qwen3": language_model(hf.Qwen3Config),
    "restorer": (Restorer, lambda: crops(32)),
    "densenet": classifier("densenet121", block_config=(2, 2, 2, 2), growth_rate=8),
    "ghostnet": classifier("ghostnet_050"),
    "mobilevit": classifier("mobilevit_xxs"),
    "swin": classifier(
        "swin_tiny_patch4_window7_224", img_size=64, window_size=4, embed_dim=24, depths=(2, 2), num_heads=(2, 4)
    ),
    "regnet": classifier("regnety_002"),
    "segformer": (segformer, lambda: crops(64)),
    "whisper": (whisper_encoder, spectra),
    "gemma2": language_model(hf.Gemma2Config),
    "gpt2": language_model(hf.GPT2Config),
}


def pretrained_classifier(name: str) -> tuple[Build, Samples]:
    return lambda: timm.create_model(name, pretrained=True), lambda: crops(224)


MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
SENTENCES = [
    "The ferry left the harbour a little after six, while the fog still lay on the water.",
    "Tom sighed.",
    "Prices rose by two percent in March.",
    "Where did you put the spare key to the shed?",
    "Mix the flour with the butter, then add one egg.",
    "A kernel is small, so its weights stay in the cache.",
]


def minilm() -> nn.Module:
    model = hf.AutoModel.from_pretrained(MINILM)
    return Called(model, lambda model, x: model(x, attention_mask=x != 0).last_hidden_state)


def sentences() -> list[np.ndarray]:
    ids = hf.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="np")["input_ids"]
    return [row[None] for row in ids]


def whisper() -> nn.Module:
    return Called(hf.AutoModel.from_pretrained(WHISPER).encoder, lambda model, x: model(x).last_hidden_state)


def mel_spectra() -> list[np.ndarray]:
    extract = hf.AutoFeatureExtractor.from_pretrained(WHISPER)
    return [extract(wave[0], sampling_rate=16000, return_tensors="np").input_features for wave in waves(80000)[:2]]


PRETRAINED: dict[str, tuple[Build, Samples]] = {
    "mobilenetv2_100": pretrained_classifier("mobilenetv2_100.ra_in1k"),
    "mobilenetv3_small_100": pretrained_classifier("mobilenetv3_small_100.lamb_in1k"),
    "efficientnet_b0": pretrained_classifier("efficientnet_b0.ra_in1k"),
    "all-MiniLM-L6-v2": (minilm, sentences),
    "whisper-tiny-encoder": (whisper, mel_spectra),
}
