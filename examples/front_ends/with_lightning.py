"""Lightning's Trainer, which starts its own ranks.

shardwise as-deepspeed python with_lightning.py MODEL TEXT OUT --ranks 2
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from rows import parse, record, token_rows
from transformers import AutoModelForCausalLM


class LanguageModel(lightning.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, rows):
        loss = self.model(input_ids=rows, labels=rows, use_cache=False).loss
        mean = self.trainer.strategy.reduce(loss.detach().clone())
        if self.trainer.is_global_zero:
            record(options, self.global_step + 1, mean)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, eps=1e-4, fused=True)


options = parse(ranks=2)
saving = ModelCheckpoint(
    options.out, "{step}", save_top_k=-1 if options.save_at else 0, every_n_train_steps=options.save_at
)
trainer = lightning.Trainer(
    strategy=DeepSpeedStrategy(stage=options.stage),
    devices=options.ranks,
    max_epochs=1,
    gradient_clip_val=1.0,
    callbacks=[saving],
    logger=False,
    enable_progress_bar=False,
)
rows = token_rows(options).roll(
    -options.resume * options.batch, 0
)  # a resume counts the earlier batches, but skips none
sampler = torch.utils.data.DistributedSampler(rows, options.ranks, trainer.global_rank, shuffle=False)
loader = torch.utils.data.DataLoader(rows, options.batch // options.ranks, sampler=sampler)
checkpoint = f"{options.out}/step={options.resume}.ckpt" if options.resume else None
trainer.fit(LanguageModel(options.model, options.lr), loader, ckpt_path=checkpoint)
