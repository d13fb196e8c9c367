"""Reads shards by following docs/store.md, with no code of vllm_logits."""

import itertools
import json
import math
import sys

import safetensors
import torch

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES |= {"I32": torch.int32, "I64": torch.int64}


def read_safetensors(path):
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()


def read_shard(path):
    """Yields the id, tensors and metadata of each record. Its kept fields are in the metadata."""
    tensors, metadata = read_safetensors(path)
    if metadata["format_version"] == "1":
        ids, tokens, rows, starts, _ = zip(*json.loads(metadata["records"]), strict=True)
        first_tokens, first_rows = ([0, *itertools.accumulate(each)] for each in (tokens, rows))
    else:
        ids = map(json.loads, bytes(tensors.pop("record_ids").tolist()).splitlines())
        first_tokens, first_rows, _, starts, _, *later = tensors.pop("record_index").T.tolist()
    for i, record_id in enumerate(ids):
        parts = dict.fromkeys(tensors, slice(*first_rows[i : i + 2]))
        parts |= dict.fromkeys(("pooled", "sparse_ids", "sparse_weights"), i)
        parts["token_ids"] = parts["loss_mask"] = slice(*first_tokens[i : i + 2])
        if metadata["format_version"] == "4":
            parts["packed"], parts["record_fields"] = (slice(*x[i : i + 2]) for x in later)
        arrays = {name: tensor[parts[name]] for name, tensor in tensors.items()}
        if "packed" in arrays:
            frame, count = bytes(arrays.pop("packed").tolist()), first_rows[i + 1] - first_rows[i]
            arrays |= unpack(frame, json.loads(metadata["packed"]), count)
        line = bytes(arrays.pop("record_fields").tolist()) if "record_fields" in arrays else "{}"
        yield record_id, arrays, metadata | {"start": starts[i], "fields": json.loads(line)}


def unpack(frame, listed, rows):
    content, words = iter(zstd.decompress(frame)), {}
    has_gaps = next(content)
    for name, (dtype, *shape) in listed.items():
        count = rows * math.prod(shape)
        planes = [list(itertools.islice(content, count)) for _ in range(DTYPES[dtype].itemsize)]
        words[name] = [int.from_bytes(each, "little") for each in zip(*planes, strict=True)]
    if "top_logits" in listed:
        dtype, k = listed["top_logits"]
        sign, key = 1 << (8 * DTYPES[dtype].itemsize - 1), 0
        for at, drop in enumerate(words["top_logits"]):
            key = ((key if at % k else 0) - drop) % (2 * sign)
            words["top_logits"][at] = key ^ (sign - 1) if key & sign else key
            if has_gaps and at % k and drop == 0:
                words["top_ids"][at] += words["top_ids"][at - 1]
    arrays = {}
    for name, (dtype, *shape) in listed.items():
        raw = b"".join(word.to_bytes(DTYPES[dtype].itemsize, "little") for word in words[name])
        arrays[name] = torch.frombuffer(bytearray(raw), dtype=DTYPES[dtype]).view(rows, *shape)
    return arrays
