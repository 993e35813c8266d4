import collections
import itertools

import numpy as np
import pytest
import torch

from dataservice import DataLoader
from dataservice_client import ConfigError
from dataservice_client.frameworks import delivery, keep_arrays
from dataservice_client.wire import BFLOAT16, CODES

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
Pair = collections.namedtuple("Pair", "left right")
RECIPE = {
    "batch_size": 64,
    "shuffle": True,
    "transforms": [
        {"type": "RandomResizedCrop", "args": {"size": 64}},
        {"type": "ToTensor"},
        {"type": "Normalize", "args": {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}},
        {"type": "RandomErasing"},
    ],
    "batch_transforms": [{"type": "Mixup", "args": {"num_classes": 10}}],
}


class Box:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        self.tensor = self.tensor.to(device)


def first(loader, count=4):
    with loader:
        return list(itertools.islice(loader, count))


@pytest.mark.parametrize("dtype", [dtype for dtype in CODES if dtype != BFLOAT16] + [np.dtype(complex)], ids=str)
def test_torch_tensors_share_the_arrays_memory(dtype):
    array = np.ones((2, 3), dtype)
    tensor = delivery("torch", None).prepare({"x": array}, [])["x"]
    assert (tensor.data_ptr(), str(tensor.dtype), tensor.shape) == (array.ctypes.data, f"torch.{dtype}", (2, 3))


def test_bfloat16_stays_so_in_torch_and_widens_in_numpy():
    values = torch.tensor([1.5, -3e30], dtype=torch.bfloat16)
    array = values.view(torch.int16).numpy().view(BFLOAT16)
    torch.testing.assert_close(delivery("torch", None).prepare(array, []), values, rtol=0, atol=0)
    assert delivery("numpy", None).prepare(array, []).tolist() == values.tolist()


def test_the_structure_and_what_is_no_tensor_are_kept():
    names, kept = np.array(["a", "b"]), np.ones(2)
    batch = collections.OrderedDict(pair=Pair(np.ones(1), ["text", b"bytes"]), names=names, kept=keep_arrays([kept]))
    made = delivery("torch", None).prepare(batch, [])
    assert (type(made), type(made["pair"]), type(made["pair"].left)) == (collections.OrderedDict, Pair, torch.Tensor)
    assert made["pair"].right == ["text", b"bytes"]
    assert made["names"] is names
    assert made["kept"][0] is kept


def test_whatever_can_move_is_moved_to_the_device():
    array, tensor, box = delivery("torch", "meta").prepare([np.ones(1), torch.ones(1), Box(torch.ones(1))], [])
    assert {each.device.type for each in (array, tensor, box.tensor)} == {"meta"}


def test_torch_batches_equal_numpys_and_may_be_kept_and_written_to(server):
    tensors, arrays = (
        first(server.client("demo", framework="torch", **RECIPE), 16),
        first(server.client("demo", **RECIPE), 16),
    )
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor["image"].numpy(), array["image"])
        tensor["image"].zero_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"framework": "keras"}, "not one of"),
        ({"device": "cuda"}, "needs a framework"),
        ({"framework": "torch", "device": "graphics"}, "cannot use device='graphics'"),
    ],
)
def test_a_wrong_framework_or_device_is_named(server, options, message):
    with pytest.raises(ConfigError, match=message):
        next(iter(server.client("demo", **options)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(ConfigError, match="no CUDA device"):
        delivery("torch", "cuda")


@needs_gpu
@pytest.mark.parametrize("transport", ["http", "shared"])
def test_batches_finished_on_the_gpu_equal_those_finished_on_the_cpu(server, transport):
    loader = server.client("demo", framework="torch", device="cuda", transport=transport, **RECIPE)
    on_gpu, on_cpu = first(loader), first(server.client("demo", framework="torch", **RECIPE))
    assert all(tensor.is_cuda for batch in on_gpu for tensor in batch.values())
    assert loader.stats.bytes < 1.1 * sum(batch["image"].numel() for batch in on_gpu)  # It travelled as uint8.
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


@needs_gpu
def test_gpu_memory_is_not_reused_while_the_trainer_still_reads_it(server):
    expected = [
        batch["image"].double().sum() for batch in first(server.client("demo", framework="torch", **RECIPE), 12)
    ]
    sums = []
    with server.client("demo", framework="torch", device="cuda", **RECIPE) as loader:
        for batch in itertools.islice(loader, 12):
            torch.cuda._sleep(50_000_000)  # The sum below is still queued when the batch is dropped.
            sums.append(batch["image"].double().sum())
    torch.testing.assert_close(sums, expected, check_device=False, rtol=0, atol=1.0)


@needs_gpu
def test_the_receiving_buffers_are_pinned():
    assert torch.from_numpy(delivery("torch", "cuda").buffers.take(1 << 20)).is_pinned()


@needs_gpu
@pytest.mark.parametrize("array", [np.array(2.5), np.zeros((0, 3), np.int16), np.eye(3, dtype=bool), np.arange(9.0)])
def test_pinned_tensors_keep_their_shape_and_values(array):
    tensor = delivery("torch", None, pin_memory=True).prepare(array, [])
    assert tensor.is_pinned() or not array.size
    torch.testing.assert_close(tensor, torch.from_numpy(array))


@needs_gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_dataloader_pins_or_moves_a_collate_functions_objects(workers):
    def collate(samples):
        return Pair(torch.tensor(samples), Box(torch.tensor(samples)))

    assert first(DataLoader(range(8), 2, num_workers=workers, collate_fn=collate, pin_memory=True))[0].left.is_pinned()
    pair = first(DataLoader(range(8), 2, num_workers=workers, collate_fn=collate, device="cuda"))[3]
    assert (pair.left.is_cuda, pair.right.tensor.is_cuda, pair.right.tensor.tolist()) == (True, True, [6, 7])
