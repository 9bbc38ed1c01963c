"""A fine-tune that is protected and watched. As a script it is one of two processes under FSDP."""

import json
import sys
from pathlib import Path

import numpy as np
import tiny_chats
import tiny_checkpoints as tiny
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from protected import SHORT, trainer_for

from pentimento.integrations.transformers import ForgettingCallback, protect


def trained(model, folder, **options):
    """Gives its weights, and all that was logged last."""
    trainer = trainer_for(model, folder, False, **SHORT | options)
    trainer.add_callback(ForgettingCallback(trainer, tiny_chats.rows("old", 120, 1)))
    protect(trainer)
    trainer.train()
    trainer.evaluate(trainer.train_dataset.take(16))
    whole = [each.full_tensor() if options else each for each in trainer.model.parameters()]
    logged = {key: each for entry in trainer.state.log_history for key, each in entry.items()}
    return torch.cat([each.detach().ravel() for each in whole]).numpy(), logged


def on_cpus(self, *arguments, start=AcceleratorState.__init__, **options):
    """PyTorch shards over CPUs too, but Accelerate asks it to only on other devices."""
    start(self, *arguments, **options)
    if plugin := options.get("fsdp_plugin"):
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin


if __name__ == "__main__":
    AcceleratorState.__init__ = on_cpus
    model, folder = map(Path, sys.argv[1:])
    sharding = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    weights, logged = trained(tiny.loaded(model), folder, **sharding, **batches)
    if torch.distributed.get_rank() == 0:
        np.save(folder / "weights.npy", weights)
        (folder / "logged.json").write_text(json.dumps(logged))
