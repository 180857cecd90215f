"""DistilBERT."""

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy

MODEL_TYPES = ("distilbert",)
POLICY = Policy(
    blocks="transformer.layer.*",
    hidden_size="dim",
    attention=Attention(
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        heads="n_heads",
        norm="sa_layer_norm",
        scaling="usual",
        positions="learned",
        causal=False,
    ),
    mlp=MLP(up="ffn.lin1", down="ffn.lin2", width="hidden_dim", norm="output_layer_norm", activation="activation"),
    norm=Norm(kind="layer", eps=1e-12, placement="after"),
    embedding="embeddings.word_embeddings",
    file_names=FileNames(prefixes=["distilbert"]),
)
