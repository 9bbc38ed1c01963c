"""On a GPU, where the rest of the tests also use it for whatever has a default device."""

import pytest
import tiny_chats
import torch
from protected import ADAM, Killed, trainer_for, weights_of

from pentimento.integrations.transformers import protect

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft", "ignore:Drift ended"),
]


def protected(chats, folder, lora=False, **options):
    protect(trainer := trainer_for(chats.before, folder, lora, **{"use_cpu": False} | options))
    return trainer


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (True, {"learning_rate": 1e-2, "gradient_accumulation_steps": 2, "lr_scheduler_type": "constant"}),
        (False, {"gradient_checkpointing": True, "packing": True, "per_device_train_batch_size": 8}),
    ],
)
def test_old_answers_are_kept_in_mixed_precision(chats, tmp_path, precision, lora, options):
    trainer = protected(chats, tmp_path, lora, max_steps=100, max_length=40, **options, **{precision: True})
    trainer.train()
    assert (trainer.model.device.type, trainer.accelerator.scaler is not None) == ("cuda", precision == "fp16")
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).cpu().eval()
    assert tiny_chats.accuracy(model, "old") > 0.8
    assert tiny_chats.accuracy(model, "new") > 0.9


def test_the_result_is_the_cpus_also_in_float16_and_once_resumed(chats, tmp_path):
    def trained(resume=None, **options):
        trainer = protected(chats, tmp_path, **ADAM, **options)
        if trainer.accelerator.scaler:  # From its usual scale the first steps overflow, and are skipped.
            trainer.accelerator.scaler = torch.amp.GradScaler("cuda", 2.0**8)
        trainer.train(resume)
        return weights_of(trainer).cpu()

    whole, halved, on_cpu = trained(), trained(fp16=True), trained(use_cpu=True)
    (killed := protected(chats, tmp_path, **ADAM, save_strategy="steps", save_steps=5)).add_callback(Killed())
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    moved = (whole - torch.nn.utils.parameters_to_vector(chats.first.parameters()).detach()).norm()
    assert (trained(resume=True) - whole).norm() < 1e-4 * moved
    assert (on_cpu - whole).norm() < 1e-3 * moved
    assert (halved - whole).norm() < 0.03 * moved
