"""Train a ResNet-18 with Lightning. If it is killed, run it again: it goes on from its last step.

./dev exec pip install -r requirements-lightning.txt
./dev exec python examples/resnet.py --epochs 5
"""

import argparse
import math
from typing import Any

import lightning
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import gradd

CLASSES = 10


def stripes(count: int) -> TensorDataset:
    """In place of your data: noisy images of stripes, whose direction is the class."""
    labels = torch.randint(CLASSES, (count,))
    angle = labels.view(-1, 1, 1, 1) * math.pi / CLASSES
    x, y = torch.arange(32).view(1, 32), torch.arange(32).view(32, 1)
    waves = torch.sin(x * angle.cos() + y * angle.sin() + math.tau * torch.rand(angle.shape))
    return TensorDataset(waves + torch.randn(count, 3, 32, 32), labels)


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
        )
        config.num_labels = CLASSES
        self.resnet = transformers.ResNetForImageClassification(config)

    def training_step(self, batch: list[torch.Tensor]) -> Any:
        images, labels = batch
        loss = self.resnet(images, labels=labels).loss
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        right = self.resnet(images).logits.argmax(1) == labels
        self.log("accuracy", right.float().mean(), prog_bar=True)

    def configure_optimizers(self) -> Any:
        opt = gradd.AdamW(self.named_parameters(), job="resnet")
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, max_lr=1e-3, total_steps=steps)
        return [opt], [{"scheduler": scheduler, "interval": "step"}]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--images", type=int, default=2048)
parser.add_argument("--output", default="resnet.ckpt")
arguments = parser.parse_args()

lightning.seed_everything(0)
train = DataLoader(stripes(arguments.images), batch_size=32, shuffle=True)
validation = DataLoader(stripes(128), batch_size=128)
trainer = lightning.Trainer(
    max_epochs=arguments.epochs,
    gradient_clip_val=1.0,
    enable_checkpointing=False,  # the job has every step
    callbacks=[gradd.lightning.Callback()],
)
trainer.fit(Classifier(), train, validation)
trainer.save_checkpoint(arguments.output, weights_only=True)
trainer.optimizers[0].close()  # until now, a crash loses nothing
