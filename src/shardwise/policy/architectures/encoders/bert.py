"""BERT. The cross-attention that it has as a decoder stays whole."""

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy

MODEL_TYPES = ("bert",)
POLICY = Policy(
    blocks="encoder.layer.*",
    attention=Attention(
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        heads="num_attention_heads",
        norm="attention.output.LayerNorm",
        scaling="usual",
        positions="learned",
        causal="is_decoder",
    ),
    mlp=MLP(
        up="intermediate.dense",
        down="output.dense",
        width="intermediate_size",
        norm="output.LayerNorm",
        activation="hidden_act",
    ),
    norm=Norm(kind="layer", eps="layer_norm_eps", placement="after"),
    embedding="embeddings.word_embeddings",
    file_names=FileNames(prefixes=["bert"], renames={"gamma": "weight", "beta": "bias"}),
)
