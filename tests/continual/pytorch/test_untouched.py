"""Wrapped and stateful models work, and are left as they were. Devices that are not here are stood in for."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from odd_models import Net, accuracy, blobs, trained
from torch import distributed, nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

import pentimento
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.continual.pytorch.reading import forward
from pentimento.continual.pytorch.reading.examples import BatchReader
from pentimento.continual.pytorch.reading.features import FeatureExtractor
from pentimento.papers.training import devices

TRAIN, TEST = blobs(0), blobs(1)


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_is_read_and_stays_compiled(how):
    torch._dynamo.reset()
    runs = []

    def backend(graph, example):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).eval()
    expected = model[:2](TRAIN[0]).detach()
    compiled = torch.compile(model, backend=backend) if how == "wrapped" else model.compile(backend=backend) or model
    with torch.no_grad():
        compiled(TRAIN[0])
        (found,) = (
            FeatureExtractor(compiled, "_orig_mod.1" if how == "wrapped" else "1").extract([{"0": TRAIN[0]}]).values()
        )
        before = len(runs)
        compiled(TRAIN[0])
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert len(runs) == 2 * before


def test_a_distributed_model_is_run_without_the_other_ranks(tmp_path):
    distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, called = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))), []
        model._pre_forward, own = lambda *inputs: called.append(1) or own(*inputs), model._pre_forward
        assert FeatureExtractor(model, "module.1").extract([{"0": TRAIN[0]}])["module.1"].shape == (300, 8)
        assert not called
        model(TRAIN[0])
        assert called
    finally:
        distributed.destroy_process_group()


def test_offloaded_weights(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    before = trained(Net(), TRAIN)
    after = copy.deepcopy(before).turn()
    score = accuracy(after, TEST)
    accelerate.disk_offload(after, tmp_path, "cpu")
    result = pentimento.diagnose_finetuning(before, after, TRAIN, TEST, head="heads.0")
    assert result["live"].sel(phase=1, layer=result.readout_layer).item() == score
    assert result["head_change"].sel(layer=result.readout_layer) == 0
    assert after.body.weight.is_meta


def test_state_that_changes_in_eval_mode_is_put_back():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))

        def forward(self, x):
            self.seen = self.seen + len(x)
            return x

    by_channel = FakeQuantize(MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=1)
    model = nn.Sequential(Counting(), FakeQuantize(), by_channel)
    model(TRAIN[0])
    kept, frozen = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    frozen.apply(torch.ao.quantization.disable_observer)
    found = FeatureExtractor(model, "output").extract([{"0": 5 * TEST[0]}])["output"]
    torch.testing.assert_close(model.state_dict(), kept, rtol=0, atol=0)
    np.testing.assert_array_equal(found, frozen(5 * TEST[0]))


def test_lengths_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(forward, "get_device", lambda model: torch.device("meta"))

    def packs(x, lengths):
        if not lengths.is_cpu:
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return x.device.type

    x, lengths = torch.zeros(2, 3), torch.tensor([3, 1])
    assert forward.ModelRunner(nn.Identity(), packs)({"0": x, "1": lengths}) == "meta"
    assert forward.ModelRunner(nn.Identity(), lambda x, task: task.device.type)({"0": x, "1": lengths}) == "meta"
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros_like(tensor, device="cpu"))
    ((inputs, _),) = BatchReader([((x.to("meta"), x), lengths)], "data", None)
    assert forward.ModelRunner(nn.Identity(), lambda *given: [each.device.type for each in given])(inputs) == [
        "meta",
        "cpu",
    ]


def test_the_random_state_of_mps_and_of_late_cuda_is_kept(monkeypatch):
    state, seeds = SimpleNamespace(mps=1, cuda=False), []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: state.mps)
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda value: setattr(state, "mps", value))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: state.cuda)
    generator = SimpleNamespace(initial_seed=lambda: 7, manual_seed=seeds.append)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    with preserve_rng_state():
        state.mps, state.cuda = 2, True
    assert (state.mps, seeds) == (1, [7])


def test_each_worker_gets_a_gpu_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [devices.count_workers(each) for each in ("cuda", "cuda:1", "mps", "cpu")] == [2, 1, 1, None]
    with devices.claim_device("cuda", tmp_path) as first, devices.claim_device("cuda", tmp_path) as second:
        assert (first, second) == ("cuda:0", "cuda:1")
    with devices.claim_device("cuda", tmp_path) as again:
        assert again == "cuda:0"
