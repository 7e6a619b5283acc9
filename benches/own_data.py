"""From files to answers: python -m benches.own_data DRIFTSCOPE DATA_DIR

Five pretrained models run on PNG, JPEG and WAV files with their published preprocessing, and are held to their own
Python pipelines: 35 dB, and the same answers on JPEG. Then 1,000 photographs are timed against the same as .npy files.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io.wavfile
import scipy.signal
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from skimage import data as photographs

from benches.measuring import measured, sqnr_db
from benches.workloads.pretrained import Fields

LEAST_DB, MOST_TIME, MOST_MEMORY = 35, 1.2, 1.05
RESNET = "timm/resnet18.a1_in1k"
Inputs = dict[str, torch.Tensor]
# A model, its preprocessing's file, its pipeline, and the suffixes of its samples.
Job = tuple[torch.nn.Module, str, Callable[[Path], Inputs], list[str]]


def crops(count: int) -> Iterator[Image.Image]:
    """Of 500 by 375 pixels, which is ImageNet's commonest size."""
    random, names = np.random.default_rng(0), ("chelsea", "coffee", "astronaut", "rocket")
    photos = [Image.fromarray(getattr(photographs, name)()) for name in names]
    for index in range(count):
        photo = photos[index % len(photos)]
        width = min(photo.width, photo.height * 4 // 3) * random.uniform(0.6, 1)
        left, top = random.uniform(0, photo.width - width), random.uniform(0, photo.height - width * 0.75)
        yield photo.resize((500, 375), Image.Resampling.BICUBIC, (left, top, left + width, top + width * 0.75))


def write_samples(folder: Path) -> None:
    for suffix in ("png", "jpg", "wav"):
        (folder / suffix).mkdir(parents=True, exist_ok=True)
    for index, crop in enumerate(crops(4)):
        crop.save(folder / f"png/{index}.png")
        crop.save(folder / f"jpg/{index}.jpg", quality=90)
        # Vowels: a pulse train through two resonances.
        time = np.arange(32000) / 16000
        wave = scipy.signal.sawtooth(2 * np.pi * (100 + 15 * index + 10 * time) * time) * np.sin(np.pi * 2 * time) ** 2
        for formant in (400 + 100 * index, 1900 - 250 * index):
            wave = scipy.signal.lfilter(*scipy.signal.iirpeak(formant, 4, fs=16000), wave)
        scipy.io.wavfile.write(folder / f"wav/{index}.wav", 16000, np.int16(20000 * wave / np.abs(wave).max()))


def resnet() -> Job:
    model = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return (
        model,
        hf_hub_download(RESNET, "config.json"),
        lambda path: {"x": transform(Image.open(path))[None]},
        ["png", "jpg"],
    )


def seeing(name: str, kind: Any, *fields: str) -> Job:
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model, config = Fields(kind.from_pretrained(name), *fields), hf_hub_download(name, "preprocessor_config.json")
    return model, config, lambda path: dict(processor(Image.open(path), return_tensors="pt")), ["png", "jpg"]


def hearing(name: str, model: torch.nn.Module, **fixed: torch.Tensor) -> Job:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

    def pipeline(path: Path) -> Inputs:
        return dict(extractor(scipy.io.wavfile.read(path)[1] / 32768, sampling_rate=16000, return_tensors="pt")) | fixed

    return model, hf_hub_download(name, "preprocessor_config.json"), pipeline, ["wav"]


def whisper(name: str = "openai/whisper-tiny") -> Job:
    model = Fields(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), "logits", use_cache=False)
    return hearing(name, model, decoder_input_ids=torch.tensor([[50258, 50259, 50359, 50363]]))


def wav2vec2(name: str = "facebook/wav2vec2-base-960h") -> Job:
    return hearing(name, Fields(transformers.AutoModelForCTC.from_pretrained(name), "logits"))


JOBS: dict[str, Callable[[], Job]] = {
    "resnet18": resnet,
    "vit": lambda: seeing("google/vit-base-patch16-224", transformers.AutoModelForImageClassification, "logits"),
    "detr": lambda: seeing("facebook/detr-resnet-50", transformers.AutoModelForObjectDetection, "logits", "pred_boxes"),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
}


def against_pipeline(driftscope: str, name: str, folder: Path) -> list[bool]:
    (model, config, pipeline, suffixes), program, met = JOBS[name](), folder / f"{name}.pt2", []
    if not program.exists():
        torch.export.save(
            torch.export.export(model.eval(), (), pipeline(folder / f"{suffixes[0]}/0.{suffixes[0]}")), program
        )
    for suffix in suffixes:
        files = sorted((folder / suffix).iterdir())
        with tempfile.TemporaryDirectory() as out:
            command = [driftscope, "run", program, "--inputs", folder / suffix, "--preprocess", config, "--out", out]
            subprocess.run([str(own) for own in command], check=True, stdout=subprocess.DEVNULL)
            got = [np.load(Path(out, file.stem, "output_0.npy")) for file in files]
        results = (model.eval()(**pipeline(file)) for file in files)
        expected = [(own[0] if isinstance(own, tuple) else own).numpy() for own in results]
        db = min(map(sqnr_db, expected, got))
        same = float(np.mean(np.stack(expected).argmax(-1) == np.stack(got).argmax(-1)))
        print(f"| {name} | {suffix} | {db:.1f} | {same:.1%} |", flush=True)
        met.append(same == 1 if suffix == "jpg" else db >= LEAST_DB)
    return met


def streaming(driftscope: str, folder: Path) -> list[bool]:
    _, config, pipeline, _ = resnet()
    if not (folder / "tensors/999.npy").exists():
        for name in ("photographs", "tensors"):
            (folder / name).mkdir(exist_ok=True)
        for index, crop in enumerate(crops(1000)):
            crop.save(path := folder / f"photographs/{index}.jpg", quality=90)
            np.save(folder / f"tensors/{index}.npy", pipeline(path)["x"].numpy())
    job = [driftscope, "diff", str(folder / "resnet18.pt2"), "--target=tosa:8a8w", "--no-diagnose", "--json=-"]
    images = [*job, f"--inputs={folder}/photographs", f"--preprocess={config}"]
    (report, seconds, peak), (_, plain, _) = measured(images), measured([*job, f"--inputs={folder}/tensors"])
    _, _, small_peak = measured([*images, "--limit=100"])
    print(f"1,000 photographs: {seconds:.0f} s, and {plain:.0f} s as tensors")
    print(f"{peak:.0f} MB, and {small_peak:.0f} MB for 100")
    print(json.loads(report)["comparisons"][-1]["task"])
    return [seconds <= MOST_TIME * plain, peak <= MOST_MEMORY * small_peak]


@torch.no_grad()
def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    driftscope, folder = sys.argv[1], Path(sys.argv[2]) / "own-data"
    write_samples(folder)
    print("| model | files | worst SQNR, dB | same first class |\n|---|---|---|---|")
    met = [own for name in JOBS for own in against_pipeline(driftscope, name, folder)]
    return 0 if all(met + streaming(driftscope, folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
