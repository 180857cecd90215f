"""Planning a load of Llama 3's 70B layout from 1,024 ranks onto 768, with no data. `checkpoint.py` runs it too."""

import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.harness import print_table, spread
from shardwise.checkpoint.contents import Key, OptimizerGroup, RunState, StoredSpec
from shardwise.checkpoint.native.manifest import MANIFEST, ManifestEntry, rank_file_name, read_manifest
from shardwise.checkpoint.native.planning import locate
from shardwise.checkpoint.native.rankfile import FileRecord
from shardwise.checkpoint.native.writer import draft_manifest, encode_run
from shardwise.checkpoint.state_dict import read_state_dict
from shardwise.export.sources.steps import describe_model, export_steps
from shardwise.layout import SHARD, Cut, Layout, MeshShape, Part

SIZES = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
HEADS = {"num_attention_heads": 64, "num_key_value_heads": 8}
MESHES = [((1024, 1), (768, 1)), ((128, 8), (192, 4)), ((1024, 1), (96, 8))]  # data x tensor ranks: saved, then loaded
SAVE_ID = "0123456789abcdef"


def layout_of(name, shape, data_size, tensor_size):
    cut = None
    if tensor_size > 1 and len(shape) == 2:
        dim = int("o_proj" in name or "down_proj" in name)
        heads = Part(shape[dim], 128, 8, shared="k_proj" in name or "v_proj" in name) if "attn" in name else None
        cut = Cut(dim, (heads or Part(shape[dim]),), None if "layers" in name else 64)
    return Layout.of(shape, MeshShape.of(shard=data_size, tensor=tensor_size), cut, (SHARD,))


def layouts_of(shapes, mesh):
    keys = [
        key
        for name in shapes
        for key in (Key("weight", name), *(Key("state", name, s) for s in ("exp_avg", "exp_avg_sq")))
    ]
    return {key: layout_of(key.name, shapes[key.name], *mesh) for key in keys}


def manifest_of(model, shapes, mesh):
    run = RunState(
        groups=[OptimizerGroup(list(shapes), {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1})],
        scalars={name: {"step": torch.tensor(100_000.0)} for name in shapes},
        huggingface=describe_model(model, export_steps(model, None, None, read_state_dict(model))),
    )
    entries = {
        key: ManifestEntry(StoredSpec(each.shape, torch.float32), each)
        for key, each in layouts_of(shapes, mesh).items()
    }
    ranks, sizes = mesh[0] * mesh[1], dict(zip(("data_size", "tensor_size"), mesh, strict=True))
    manifest = draft_manifest(SAVE_ID, entries, encode_run(run)[0], rank_states=ranks, **sizes)
    size = sum(entry.stored.nbytes for entry in entries.values()) // ranks
    manifest.files = [FileRecord(rank_file_name(rank, SAVE_ID), size, SAVE_ID) for rank in range(ranks)]
    return manifest.to_bytes()


def time_plan(folder, shapes, mesh, rank):
    """All that one rank does before it opens a file: read the manifest, lay out its own shards, list its reads."""
    locate.cache_clear()
    start = time.perf_counter()
    saved = {key: entry.layout for key, entry in read_manifest(folder).tensors.items()}
    now = layouts_of(shapes, mesh)
    plan = {
        key: [read for piece in layout.pieces(rank) for read in locate(saved[key], piece.logical)]
        for key, layout in now.items()
    }
    seconds = time.perf_counter() - start
    for key, reads in plan.items():
        assert sum(read.wanted.numel for read in reads) == sum(p.logical.numel for p in now[key].pieces(rank)), key
    return seconds, sum(map(len, plan.values()))


def main():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))
    shapes, rows = {name: tuple(param.shape) for name, param in model.named_parameters()}, []
    for saved, now in MESHES:
        with tempfile.TemporaryDirectory() as folder:
            size = (Path(folder) / MANIFEST).write_bytes(manifest_of(model, shapes, saved))
            ranks = [now[0] * i // 5 * now[1] + i % now[1] for i in range(5)]
            seconds, reads = zip(*(time_plan(Path(folder), shapes, now, rank) for rank in ranks), strict=True)
        meshes = [" x ".join(f"{count:,}" for count in mesh) for mesh in (saved, now)]
        rows.append((*meshes, spread(seconds), f"{max(reads):,}", f"{size / 1e6:.2f}"))
    print(
        f"\n{model.num_parameters() / 1e9:.1f}B parameters with Adam's state; five ranks of each mesh (data x tensor)."
    )
    print_table(("Saved on", "Loaded on", "Planning, s a rank (target: under 2)", "Most reads", "Manifest, MB"), rows)


if __name__ == "__main__":
    main()
