"""Makes the fuzzer's first inputs from the fixtures: seeds.py CORPUS"""

import io
import re
import sys
import zipfile
from pathlib import Path

FIXTURES = Path("fixtures")
LARGEST = 70_000
PATTERNS = {
    "onnx": "a*/*.onnx",
    "pte": "artifacts/*.pte",
    "xnnpack": "mobile/*.pte",
    "tflite": "mobile/*.tflite",
    "tosa": "artifacts/*.tosa",
    "etdump": "**/*.etdp",
    "encodings": "aimet/*.encodings",
}


def main() -> None:
    seeds = {parser: [path.read_bytes() for path in FIXTURES.glob(pattern)] for parser, pattern in PATTERNS.items()}
    seeds |= {"pt2": [], "pickle": []}
    for path in FIXTURES.glob("[mop]*/*.pt2"):
        # Stored entries can be changed in place, and compressed ones cannot.
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(stored := io.BytesIO(), "w") as copy:
            for name in source.namelist():
                copy.writestr(name, re.sub(rb'"metadata": \{"[^{}]*\}', b'"metadata": {}', source.read(name)))
                seeds["pickle"] += [source.read(name)] if name.endswith("model.pt") else []
        seeds["pt2"].append(stored.getvalue())
    settings = re.findall(r"`(\w+)` \|", Path("docs/recipes.md").read_text())
    rules = [
        f'op = "MatMul"\n{key} = {value}'
        for key in settings
        for value in (8, "true", '"block"', "{ min = -1, max = 1 }")
    ]
    seeds["recipe"] = [f"version = 1\n[options]\nkv_8bit = true\n[[rule]]\n{rule}\n".encode() for rule in rules]
    for parser, files in seeds.items():
        (folder := Path(sys.argv[1], parser)).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(own for own in files if len(own) <= LARGEST):
            (folder / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main()
