#!/usr/bin/env python3
"""Records what transformers computes for the models of examples/classify.cpp and examples/transcribe.cpp.

Needs torch, transformers and pillow, and Debian's python-matplotlib-data and pocketsphinx-testdata, whose photograph
and LibriVox recording are in the public domain. Rewrites tests/cli/data/real_examples.json.
"""

import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

OUTPUT = Path(__file__).resolve().parent.parent / "tests/cli/data/real_examples.json"

PICTURE = "/usr/share/matplotlib/mpl-data/sample_data/grace_hopper.jpg"
CORNER = (128, 64, 384, 320)  # of the size that the model's preprocessing resizes to
SPEECH = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0870.wav"


def record_classifier(name: str) -> dict[str, Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    picture = Image.open(PICTURE)
    whole, corner = model(**processor([picture, picture.crop(CORNER)], return_tensors="pt")).logits
    return {
        "model": name,
        "input": PICTURE,
        "label": model.config.id2label[int(whole.argmax())],
        "logits": [round(value, 2) for value in whole.tolist()],
        "corner": CORNER,
        "corner_logits": [round(value, 4) for value in corner.tolist()],
    }


def record_transcript(name: str) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    with wave.open(SPEECH) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe")
    return {"model": name, "input": SPEECH, "text": processor.decode(tokens[0], skip_special_tokens=True)}


def main() -> None:
    with torch.no_grad():
        record = {
            "transformers": transformers.__version__,
            "classify": record_classifier("microsoft/resnet-50"),
            "transcribe": record_transcript("openai/whisper-tiny"),
        }
    OUTPUT.write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
