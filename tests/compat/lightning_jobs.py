"""Lightning's Trainer and Fabric under `deepspeed`, against a plain loop. It takes a folder and a stage."""

import sys
import warnings
from collections import UserDict, UserList
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn

FOLDER, STAGE = Path(sys.argv[1]), int(sys.argv[2])
ROWS = torch.randn(24, 7, generator=torch.Generator().manual_seed(0))
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "default_root_dir": FOLDER}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 7)))


def optimizer_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)


def loss_of(model, rows):
    return (model(rows) - rows).square().mean()


def plain(epochs, rows=ROWS):
    """An update is two batches of 6 rows. Lightning weighs a last one that is alone by a half too."""
    model = network()
    optimizer, scheduler = optimizer_of(model)
    for part in rows.split(12) * epochs:
        (loss_of(model, part) * len(part) / 12).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model


def check(model, epochs, rows=ROWS):
    weights = [param.detach().clone() for param in model.parameters()]
    torch.testing.assert_close(weights, list(plain(epochs, rows).parameters()), rtol=1e-5, atol=1e-6)


class Module(lightning.LightningModule):
    def __init__(self, width=7, activation=torch.tanh):
        super().__init__()
        self.save_hyperparameters()
        self.model = None

    def configure_model(self):
        self.model = self.model or network()

    def training_step(self, rows):
        return loss_of(self.model, rows)

    def validation_step(self, rows):
        self.log("loss", loss_of(self.model, rows), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_of(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(rows=ROWS):
    sampler = torch.utils.data.DistributedSampler(rows, 2, torch.distributed.get_rank(), shuffle=False)
    return torch.utils.data.DataLoader(rows, 3, sampler=sampler)


def trainer_of(epochs, **options):
    options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "strategy": DeepSpeedStrategy(stage=STAGE)}
    return lightning.Trainer(devices=2, max_epochs=epochs, **QUIET, **options)


def with_trainer():
    (first := trainer_of(1)).fit(module := Module(), loader(), loader())
    assert hasattr(module.model[0].weight, "ds_id") == (STAGE == 3)
    check(module, 1)
    for _ in range(2):
        first.save_checkpoint(FOLDER / "last.ckpt")
    (second := trainer_of(2)).fit(module := Module(), loader(), ckpt_path=FOLDER / "last.ckpt")
    check(module, 2)
    for checkpoint, epochs in ((None, 2), (FOLDER / "last.ckpt", 1)):
        (result,) = second.test(module, loader(), checkpoint, verbose=False)
        assert result["loss"] == pytest.approx(loss_of(plain(epochs), ROWS).item(), rel=1e-5)
    if second.is_global_zero:
        convert_zero_checkpoint_to_fp32_state_dict(FOLDER / "last.ckpt", FOLDER / "one.ckpt")
        loaded = Module.load_from_checkpoint(FOLDER / "one.ckpt", weights_only=True)
        check(loaded, 1)
        assert loaded.hparams.width == 7
    second.strategy.barrier()
    module = Module()
    module.hparams["nested"] = UserDict(widths=UserList([1, 2]))  # as Hydra's
    trainer_of(2, val_check_interval=1).fit(module, loader(ROWS[:18]), loader())  # which saves in an accumulation too
    check(module, 2, ROWS[:18])
    trainer_of(1, precision="bf16-true").fit(module := Module(), loader())
    torch.testing.assert_close(module.model[0].weight.float(), plain(1)[0].weight, rtol=0, atol=0.02)


def with_fabric(resume):
    config = {"zero_optimization": {"stage": STAGE}, "gradient_clipping": 0.3}
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=lightning.fabric.strategies.DeepSpeedStrategy(config=config), devices=2
    )
    fabric.launch()
    with fabric.init_module():
        model = network()
    optimizer, scheduler = optimizer_of(model)
    model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    state = {"model": model, "optimizer": optimizer, "schedule": scheduler, "epoch": 0}
    if resume:
        fabric.load(FOLDER / "fabric", state)
    for number, rows in enumerate(loader(), 1):
        fabric.backward(loss_of(model, rows) / 2)
        if number % 2 == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    fabric.save(FOLDER / "fabric", state | {"epoch": state["epoch"] + 1})
    check(model, state["epoch"] + 1)
    assert state["epoch"] == resume


warnings.simplefilter("ignore")
torch.distributed.init_process_group("gloo")
with_trainer()
with_fabric(resume=False)
with_fabric(resume=True)
