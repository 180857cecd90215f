"""GPT-J. Its attention and its MLP read one norm."""

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy, Rotary

ATTENTION = Attention(
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    output="attn.out_proj",
    heads="n_head",
    norm="ln_1",
    scaling="usual",
    positions=Rotary(size="rotary_dim", pairs="neighbours"),
    causal=True,
)
MODEL_TYPES = ("gptj",)
POLICY = Policy(
    blocks="h.*",
    hidden_size="n_embd",
    attention=ATTENTION,
    mlp=MLP(up="mlp.fc_in", down="mlp.fc_out", width="n_inner", norm="ln_1", activation="activation_function"),
    norm=Norm(kind="layer", eps="layer_norm_epsilon"),
    parallel_residual=True,
    embedding="wte",
    file_names=FileNames(prefixes=["transformer"]),
)
