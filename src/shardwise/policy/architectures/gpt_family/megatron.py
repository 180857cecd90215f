"""A GPT with Megatron-LM's module names and arguments, and its QKV layout since checkpoint version 2."""

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy

MODEL_TYPES = ("megatron-gpt",)
POLICY = Policy(
    blocks="language_model.encoder.layers.*",
    attention=Attention(
        qkv="self_attention.query_key_value",
        layout="interleaved",
        output="self_attention.dense",
        heads="num_attention_heads",
        attributes={
            "self_attention.num_attention_heads_per_partition": "heads",
            "self_attention.hidden_size_per_partition": "width",
        },
        norm="input_layernorm",
        scaling="usual",
        positions="learned",
        causal=True,
    ),
    mlp=MLP(
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
        width="ffn_hidden_size",
        norm="post_attention_layernorm",
        activation="gelu_pytorch_tanh",
    ),
    norm=Norm(kind="layer", eps="layernorm_epsilon"),
    embedding="language_model.embedding.word_embeddings",
    file_names=FileNames(
        prefixes=["module", "model", "language_model"],
        renames={"transformer": "encoder", "attention": "self_attention"},
    ),
)
