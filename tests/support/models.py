"""Tiny models with awkward sizes, and batches for them. Each model returns its loss, or an object that has one."""

import torch
from torch import nn

VOCABULARY = 67


def _transformer(class_name, config_name, **settings):
    import transformers

    config = getattr(transformers, config_name)(**{"vocab_size": VOCABULARY, **settings})
    return getattr(transformers, class_name)(config)


_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"hidden_size": 32, "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2, **_TOKENS}


def llama(**changes):
    settings = {**_LLAMA, "num_hidden_layers": 2, "tie_word_embeddings": True, **changes}
    return _transformer("LlamaForCausalLM", "LlamaConfig", **settings)


def large_vocabulary(tied=True, **changes):
    """As in real models, the embedding is larger than a block."""
    return llama(vocab_size=1001, tie_word_embeddings=tied, **changes)


def mixtral():
    settings = {**_LLAMA, "intermediate_size": 12, "num_hidden_layers": 2, "num_local_experts": 13}
    return _transformer("MixtralForCausalLM", "MixtralConfig", **settings)


def gpt2(dropout=0.0):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return _transformer(
        "GPT2LMHeadModel", "GPT2Config", n_embd=20, n_layer=2, n_head=2, n_positions=31, **dropouts, **_TOKENS
    )


def bert():
    sizes = {"hidden_size": 20, "intermediate_size": 37, "num_attention_heads": 2, "num_hidden_layers": 2}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return _transformer(
        "BertForMaskedLM", "BertConfig", vocab_size=301, max_position_embeddings=31, **sizes, **dropouts
    )


def t5():
    sizes = {"d_model": 20, "d_kv": 7, "d_ff": 37, "num_layers": 2, "num_heads": 2}
    return _transformer("T5ForConditionalGeneration", "T5Config", dropout_rate=0.0, decoder_start_token_id=0, **sizes)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, x):
        return torch.relu_(x + self.norm2(self.conv2(torch.relu_(self.norm1(self.conv1(x))))))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 5, 3)
        self.stages = nn.Sequential(Residual(5), Residual(5))
        self.head = nn.Linear(5, 2)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, images, labels):
        logits = self.head(self.stages(self.stem(images)).mean((2, 3)))
        return nn.functional.cross_entropy(logits * self.temperature, labels)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 3))

    def forward(self, x, y):
        prediction = self.layers(x.to(self.layers[0].weight.dtype))
        return nn.functional.mse_loss(prediction.float(), y)


def token_batch(rows, length=3):
    tokens = torch.randint(3, VOCABULARY, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def image_batch(rows):
    return {"images": torch.randn(rows, 2, 7, 7), "labels": torch.randint(2, (rows,))}


def vector_batch(rows):
    return {"x": torch.randn(rows, 7), "y": torch.randn(rows, 3)}


def seeded(make, *args, seed=0, **kwargs):
    torch.manual_seed(seed)
    return make(*args, **kwargs)


def batches(make_batch, steps=3, rows=12):
    torch.manual_seed(1)
    return [make_batch(rows) for _ in range(steps)]


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output.loss


def save_word_tokenizer(folder):
    """Its word `w7` is token 7."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
