import numpy as np

from dataservice_client import wire

LOADER = {
    "dataset": "pictures",
    "batch_size": 7,
    "transforms": [
        {"type": "RandomResizedCrop", "args": {"size": 48, "interpolation": "bicubic"}},
        {"type": "RandomHorizontalFlip"},
        {"type": "RandAugment"},
        {"type": "ToTensor"},
        {"type": "Normalize", "args": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
        {"type": "RandomErasing", "args": {"value": "random"}},
    ],
    "batch_transforms": [{"type": "Mixup", "args": {"cutmix_alpha": 1, "mode": "elem"}}],
}


def test_the_client_finishes_the_timm_recipe_to_the_servers_bytes(serve):
    server = serve({"datasets": {"pictures": {"type": "Demo"}}, "loaders": {"timm": LOADER}})
    for framework in ("numpy", "torch"):
        with server.client("timm", framework=framework) as loader:
            for step, batch in zip(range(3), loader, strict=False):
                finished, _ = wire.load(server.request("GET", f"/loaders/timm/batches/{step}").content)
                for field, shape in (("image", (7, 3, 48, 48)), ("label", (7, 1000))):
                    assert (finished[field].dtype, finished[field].shape) == (np.float32, shape)
                    assert np.asarray(batch[field]).tobytes() == finished[field].tobytes()
