#!/usr/bin/env python3
"""Copies a GGUF model with each quantized matrix replaced by random blocks of another type, for timing.

    bench/retype.py 1b.gguf 1b-iq2_xs.gguf IQ2_XS

Weights have about zero mean and a variance of 1 / columns, so activations stay finite. Needs the gguf package.
"""

import argparse

import gguf
import numpy as np
from numpy.typing import NDArray

# The root mean square of a block of random bytes whose scale is 1.
SPREADS = {"Q4_0": 4.6, "Q8_0": 74, "IQ4_XS": 1260, "IQ2_XS": 50, "IQ1_M": 7.4, "MXFP4": 5.9, "Q1_0": 1}


def random_matrix(random: np.random.Generator, shape: list[int], name: str) -> NDArray[np.uint8]:
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    count = int(np.prod(shape)) // elements
    blocks = random.integers(0, 256, (count, size), np.uint8)
    scale = shape[-1] ** -0.5 / SPREADS[name]
    if name == "MXFP4":
        blocks[:, 0] = 128 + round(np.log2(scale))
        return blocks.reshape(*shape[:-1], -1)
    halves = np.where(blocks[:, 0] & 1, scale, -scale).astype("<f2").view("<u2")
    words = blocks.view("<u2")
    if name == "IQ1_M":  # its scale is spread over the top nibbles of the last four words
        for nibble in range(4):
            words[:, nibble - 4] = words[:, nibble - 4] & 0xFFF | halves >> 4 * nibble << 12
    else:
        words[:, 0] = halves
    return blocks.reshape(*shape[:-1], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("type", type=str.upper, choices=SPREADS)
    settings = parser.parse_args()

    reader = gguf.GGUFReader(settings.model)
    writer = gguf.GGUFWriter(settings.output, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", "general.file_type"):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    random = np.random.default_rng(0)
    for tensor in reader.tensors:
        if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] == 1:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        else:
            matrix = random_matrix(random, [int(size) for size in reversed(tensor.shape)], settings.type)
            writer.add_tensor(tensor.name, matrix, raw_dtype=gguf.GGMLQuantizationType[settings.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
