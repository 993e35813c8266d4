import torch
from accelerate import Accelerator
from common import ACCUMULATION, EPOCHS, FOLDER, Model, loader_for, runs

for run, step in runs():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    plain = Model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(plain, optimizer, loader_for(run))
    accelerator.register_for_checkpointing(loader)
    if step:
        accelerator.load_state(FOLDER / f"step-{step}")
    updates = step or 0
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            if loader.info.state["finished"]:  # Step at the end of an epoch, as Accelerate does with its own loaders.
                accelerator.step = ACCUMULATION - 1
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and not step:
                updates += 1
                accelerator.save_state(FOLDER / f"step-{updates}")
    plain.report(run)
accelerator.end_training()
