"""A plain loop under `@hydra.main`, for Hydra's own launchers to sweep."""

import hydra
from hydra.core.config_store import ConfigStore

ConfigStore.instance().store("short", {"seed": 0, "updates": 1})


@hydra.main(version_base=None, config_name="short")
def main(config):
    import torch
    import workloads

    torch.manual_seed(config.seed)
    model = workloads.model("mlp").to(workloads.DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(workloads.dataset("mlp"), workloads.BATCH["mlp"], shuffle=True)
    for _, batch in zip(range(config.updates), loader, strict=False):
        optimizer.zero_grad()
        workloads.loss(model, [each.to(workloads.DEVICE) for each in batch]).backward()
        optimizer.step()
    torch.save(model.state_dict(), f"model_{config.seed}.pt")


if __name__ == "__main__":
    main()
