"""Files as Megatron's tensor-parallel ranks write them, made from the format's description alone."""

import argparse

import torch

_ORDERS = {0: (1, 0, 2, 3), 1: (0, 2, 1, 3), 2: (0, 1, 2, 3), 3: (0, 1, 2, 3)}  # from [head, kind, feature, input]


def rank_state(model, ranks, rank, version):
    """A rank's slices of a model whose QKV rows go head by head."""
    state, heads = {}, model.config.num_attention_heads
    for name, value in model.state_dict().items():
        if "query_key_value" in name:
            own = value.reshape(heads, 3, value.shape[0] // (3 * heads), -1).tensor_split(ranks)[rank]
            value = own.permute(_ORDERS[version]).reshape(-1, *value.shape[1:])
        elif "word_embeddings" in name:
            padding = torch.randn(-len(value) % (16 * ranks), value.shape[1])
            value = torch.cat([value, padding]).chunk(ranks)[rank]
        elif "dense_h_to_4h" in name:
            value = value.tensor_split(ranks)[rank]
        elif name.endswith(("dense.weight", "dense_4h_to_h.weight")):
            value = value.tensor_split(ranks, 1)[rank]
        if "output_layer" not in name:
            state[name] = value.clone()
    return state


def nested(state, version):
    """Before version 3 the encoder was called a transformer, and its self-attention an attention."""
    embedding = {
        kind: {"weight": state[f"language_model.embedding.{kind}.weight"]}
        for kind in ("word_embeddings", "position_embeddings")
    }
    encoder = {name.partition("encoder.")[2]: value for name, value in state.items() if "encoder." in name}
    if version == 3:
        return {"language_model": {"embedding": embedding, "encoder": encoder | {"layers.0._extra_state": None}}}
    old = {name.replace("self_attention", "attention"): value for name, value in encoder.items()}
    return {"language_model": {"embedding": embedding, "transformer": old}}


def write(model, folder, ranks, version, edit=lambda content, rank: None):
    """Returns the list that names the files."""
    names = [f"mp_rank_{rank:02}/model_optim_rng.pt" for rank in range(ranks)]
    for rank, name in enumerate(names):
        args = argparse.Namespace(
            tensor_model_parallel_size=ranks,
            num_attention_heads=model.config.num_attention_heads,
            make_vocab_size_divisible_by=16,
            params_dtype=torch.float32,
        )
        content = {"args": args, "iteration": 7, "model": nested(rank_state(model, ranks, rank, version), version)}
        content |= {"checkpoint_version": float(version)} if version else {}
        edit(content, rank)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, folder / name)
    return {"type": "Megatron", "version": float(version), "checkpoints": names, "base_dir": str(folder)}
