"""Jobs under Hugging Face's and Lightning's trainers, each resumed from a real checkpoint."""

import logging
import tempfile

import torch
from parts import Net, main, show


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": torch.full((8,), index / 8), "labels": torch.zeros(1)}


def hugging_face(where):
    from transformers import Trainer, TrainingArguments

    class Model(Net):
        def forward(self, x, labels):
            is_due = trainer.state.global_step == 7 and self.training == (where == "training")
            self.blocks[1].root.fault = "forward" if is_due else None
            show(trainer.state.global_step, loss := (super().forward(x) - labels).square().mean())
            return {"loss": loss}

    with tempfile.TemporaryDirectory() as folder:
        for steps in (None, 9):
            arguments = TrainingArguments(
                folder,
                max_steps=steps or 5,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                save_steps=5,
                eval_strategy="steps",
                eval_steps=7,
                use_cpu=True,
                disable_tqdm=True,
                report_to=[],
            )
            trainer = Trainer(Model(), arguments, train_dataset=Data(), eval_dataset=Data())
            trainer.log = lambda *_: None  # it would print times
            trainer.train(resume_from_checkpoint=bool(steps))


def lightning(where):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, data):
            is_due = self.global_step == 7 and self.training == (where == "training")
            self.net.blocks[1].root.fault = "forward" if is_due else None
            show(self.global_step, loss := self.net(data["x"]).square().mean())
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    logging.disable(logging.INFO)
    loader = torch.utils.data.DataLoader(Data(), 4)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    with tempfile.TemporaryDirectory() as folder:
        for path in (None, f"{folder}/saved"):
            steps = 9 if path else 5
            trainer = lightning.Trainer(
                max_steps=steps, accumulate_grad_batches=2, accelerator="cpu", **quiet
            )
            trainer.fit(Model(), loader, loader, ckpt_path=path)
            trainer.save_checkpoint(f"{folder}/saved")


if __name__ == "__main__":
    main(globals())
