"""The hooks of a module that Onward does not call, each with what takes its place."""

import inspect
from typing import Any

from onward import InputError

_MODES = "Override train(mode) instead."
_BACKWARD = "Onward runs the backward pass. Read or change the gradients in on_before_optimizer_step."
_STEP = "Onward steps the optimizer. Use on_before_optimizer_step, on_train_batch_end or a scheduler."
_SAVED = (
    "Onward saves the module's plain attributes itself. For more, write get_extra_state and set_extra_state."
)
_PREDICT = "Onward writes what predict_step returns. Work on that file, or on the rows of trainer.predict()."
_WAYS = {
    "backward": _BACKWARD,
    "on_before_backward": _BACKWARD,
    "on_after_backward": _BACKWARD,
    "optimizer_step": _STEP,
    "optimizer_zero_grad": _STEP,
    "on_before_zero_grad": _STEP,
    "on_validation_model_zero_grad": _STEP,
    "configure_gradient_clipping": "Set clip_norm or clip_value, or clip in on_before_optimizer_step.",
    "configure_callbacks": "Write each as an onward.Hook, or choose one: hooks=[early_stopping].",
    "configure_sharded_model": "Use configure_model, and strategy=fsdp.",
    "transfer_batch_to_device": "Onward moves tensors, containers and whatever has a to(device). Give the batch one.",
    "on_before_batch_transfer": "Do that in the loader's collate_fn, or in on_after_batch_transfer.",
    "on_exception": "Onward records a failure, and retries what may pass. Clean up with atexit.",
    "on_save_checkpoint": _SAVED,
    "on_load_checkpoint": _SAVED,
    **{
        f"on_{stage}_model_{mode}": _MODES
        for stage in ("validation", "test", "predict")
        for mode in ("eval", "train")
    },
    **{
        f"{stage}_{span}_end": f"Lightning 2 dropped it too. Use on_{stage.removesuffix('ing')}_{now}_end."
        for stage in ("training", "validation", "test")
        for span, now in (("epoch", "epoch"), ("step", "batch"))
    },
}
_IN_PREDICTION = {
    f"on_predict{span}_{end}": _PREDICT for span in ("", "_epoch", "_batch") for end in ("start", "end")
}


def overrides(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    inherited = home.startswith(("lightning.pytorch.core.", "pytorch_lightning.core."))
    # `from_datasets` gives a data module Lightning's own functions as its loaders.
    return method is not None and (not inherited or hook in vars(owner))


def refuse_hooks(owner: Any, *, predicting: bool = False) -> None:
    ways = _IN_PREDICTION if predicting else _WAYS
    if lines := [
        f"{type(owner).__name__}.{hook}. {way}" for hook, way in ways.items() if overrides(owner, hook)
    ]:
        raise InputError("\n".join(f"Onward does not call {line}" for line in lines))


def check_module(module: Any) -> None:
    name = type(module).__name__
    if not hasattr(module, "automatic_optimization"):
        raise InputError(f"The model is a {name}, and not a LightningModule. Leave out experiment=lightning.")
    if not module.automatic_optimization:
        raise InputError(
            f"{name} sets automatic_optimization = False, but Onward steps the optimizers itself. "
            "Give each optimizer a part under components, and write a task that yields each loss."
        )
    if not overrides(module, "training_step"):
        raise InputError(f"{name} has no training_step. Give it one.")
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
            raise InputError(
                f"{name}.{step} takes dataloader_iter, but Onward fetches the batches. Take batch."
            )
    refuse_hooks(module)
