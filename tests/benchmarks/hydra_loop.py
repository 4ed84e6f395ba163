"""A plain loop under `@hydra.main`, for Hydra's own launchers to sweep."""

from itertools import chain, repeat

import hydra
from hydra.core.config_store import ConfigStore

ConfigStore.instance().store("short", {"seed": 0, "updates": 1, "name": "mlp", "mlflow": False})


@hydra.main(version_base=None, config_name="short")
def main(config):
    import torch
    import workloads

    torch.manual_seed(config.seed)
    model = workloads.model(config.name).to(workloads.DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(
        workloads.dataset(config.name), workloads.BATCH[config.name], shuffle=True
    )
    if config.mlflow:
        import mlflow

        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        mlflow.start_run()
        mlflow.log_params(dict(config))
    for step, batch in zip(range(1, config.updates + 1), chain.from_iterable(repeat(loader)), strict=False):
        optimizer.zero_grad()
        loss = workloads.loss(model, [each.to(workloads.DEVICE) for each in batch])
        loss.backward()
        optimizer.step()
        if config.mlflow and step % 10 == 0:
            mlflow.log_metric("loss", loss.item(), step)
    torch.save(model.state_dict(), f"model_{config.seed}.pt")
    if config.mlflow:
        mlflow.end_run()


if __name__ == "__main__":
    main()
