"""A checkpoint's Hugging Face model, built again around the weights that were scored, and saved by its library."""

import copy
import logging
import os
import pkgutil
import warnings
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.errors import InputError, abridge
from onward.recipes.checks import hf_extra
from onward.recipes.huggingface import Weights
from onward.run import files

log = logging.getLogger(__name__)

ONE_FILE = "Export its weights as one file instead: onward export RUN model.safetensors"
_NOTICEABLE = 0.02  # of what the run has learnt
# Without the auxiliary terms, the folder's own `.loss` is the run's score.
_AFTER_TRAINING = {"use_cache": True, "output_router_logits": False, "z_loss_coefficient": 0.0}
_WRAPPED = "base_model.model."  # what peft puts before a model's keys


def rounded(name: str, weight: torch.Tensor, dtype: str) -> torch.Tensor:
    if not weight.is_floating_point():
        return weight
    result = weight.to(getattr(torch, dtype))
    if (weight.isfinite() & ~result.isfinite()).any():
        raise InputError(f"{name} has values that {dtype} cannot hold. Leave out --dtype, or use bfloat16.")
    return result


def is_close(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    """Not exact, since an adapter such as PiSSA computes its base again when it is loaded."""
    ours = ours.detach().to(theirs.dtype)
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, 1e-4, 1e-6, equal_nan=True)


def stock_class(about: Mapping[str, Any]) -> str | None:
    """The library's own model that the described one is, or is a subclass of."""
    first = next((each for each in about["classes"] if each.startswith("transformers.models.")), None)
    return None if first is None or first.endswith("PreTrainedModel") else first


class _Rounding:
    """Adds up how much of training's change is lost in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._learnt = 0.0  # the squared size of the change
        self._lost = 0.0  # how much of that the rounding takes back

    def add(self, before: torch.Tensor, after: torch.Tensor) -> None:
        change = after - before
        self._learnt += float(change.square().sum())
        self._lost += float(((after - after.to(self._dtype)) * change).sum())

    def report(self, cure: str) -> None:
        if self._lost > self._learnt * _NOTICEABLE:
            log.warning(
                f"Rounding to {str(self._dtype).removeprefix('torch.')} undoes {self._lost / self._learnt:.0%} of the "
                f"run's small change, so the folder may score worse than the run. {cure}"
            )


class SavedModel:
    """Owns the model, with any adapters, as `checkpoint.huggingface` described it."""

    def __init__(self, about: Mapping[str, Any], weights: Mapping[str, Any], ties: list[list[str]]) -> None:
        self.about = about
        prefix = about["prefix"]
        if outside := [key for key in weights if not key.startswith(prefix)]:
            raise InputError(
                f"The model has weights outside its Hugging Face part ({abridge(outside, 3)}), "
                f"which a folder would lose. {ONE_FILE}"
            )
        added = _WRAPPED if about["adapters"] and not about["wrapped"] else ""
        names = {added + key.removeprefix(prefix): key for key in weights}
        self.model = self._fitting_model(names)
        first = {key: group[0] for group in ties for key in group}
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        read = {}
        for name, key in names.items():
            if (key := first.get(key, key)) not in read:
                read[key] = nn.Parameter(weights[key], False) if name in parameters else weights[key]
        state = {name: read[first.get(key, key)] for name, key in names.items()}
        expected = self.model.state_dict()
        if reshaped := [name for name in parameters if state[name].shape != expected[name].shape]:
            raise InputError(f"The shape of {abridge(reshaped, 3)} is not what the config says. {ONE_FILE}")
        self.model.load_state_dict(state, assign=True)
        self.model.eval()
        self.base = self.model.get_base_model() if about["adapters"] else self.model
        self._held_dtype: torch.dtype = max(self.base.parameters(), key=torch.numel).dtype

    def _fitting_model(self, keys: Mapping[str, str]) -> Any:
        """Of the library's class if that has these keys, since anybody can load it. Else of the user's own."""
        own = self.about["classes"][0]
        problem = f"its class {own.partition(':')[2]} is defined in a script or a function"
        importable = not own.startswith("__main__:") and "<" not in own
        for name in dict.fromkeys(filter(None, [stock_class(self.about), own if importable else None])):
            try:
                model = self._empty_model(pkgutil.resolve_name(name))
            except (ImportError, AttributeError, TypeError) as error:
                problem = f"{name} cannot be built from its config ({error})"
                continue
            if odd := model.state_dict().keys() ^ keys.keys():
                problem = f"{name.partition(':')[2]} and the checkpoint differ in {abridge(sorted(odd), 3)}"
                continue
            return model
        raise InputError(f"from_pretrained could not load this model: {problem}. {ONE_FILE}")

    def _empty_model(self, kind: Any) -> Any:
        config = kind.config_class.from_dict(copy.deepcopy(self.about["config"]))
        config.name_or_path = ""  # nothing is to be fetched
        with torch.device("meta"):
            model = kind(config)
        if not self.about["adapters"]:
            return model
        peft = hf_extra("peft")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice on the settings, which training has given
            for index, name in enumerate(self.about["adapters"]):
                settings = self._adapter_config(name)
                if hasattr(settings, "init_lora_weights"):
                    settings.init_lora_weights = True  # some ways of starting compute with the base's values
                if index:
                    model.add_adapter(name, settings)
                else:
                    model = peft.get_peft_model(model, settings, name)
        if len(self.about["adapters"]) > 1:
            model.base_model.set_adapter(self.about["active"])
        return model

    def _adapter_config(self, name: str) -> Any:
        return hf_extra("peft").PeftConfig.from_peft_type(**copy.deepcopy(self.about["adapters"][name]))

    def exact_dtype(self) -> str:
        """The narrowest type that loses nothing. An adapter's change is often smaller than half precision's spacing."""
        types = {each.dtype for each in self.model.parameters() if each.is_floating_point()}
        widest = reduce(torch.promote_types, [*types, *[torch.float32] * bool(self.about["adapters"])])
        return str(widest).removeprefix("torch.")

    def write_adapter(self, folder: Path, name: str) -> None:
        """For the base of that name. The two must make the run's model, though a hook may change any weight."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # peft's, of what is checked here
            base = self._load_base(name, dtype=self._held_dtype)
            size = getattr(self.base.config.get_text_config(), "vocab_size", None)
            resized = getattr(base.config.get_text_config(), "vocab_size", None) != size
            if resized:
                base.resize_token_embeddings(size, mean_resizing=False)
                log.warning(f"The adapter loads only after resize_token_embeddings({size}) on its base.")
            for each in self.about["adapters"]:
                self.model.peft_config[each] = self._adapter_config(each)
                self.model.peft_config[each].base_model_name_or_path = name
            # By itself peft misses a new size that is in the text's part of a multimodal config.
            self.model.save_pretrained(str(folder), save_embedding_layers=resized or "auto")
            active = self.about["active"][0]
            place = folder if active == "default" else folder / active  # as peft lays them out
            loaded = hf_extra("peft").PeftModel.from_pretrained(base, str(place), active, torch_device="cpu")
        ours = dict(self.model.named_parameters(remove_duplicate=False))
        changed = [
            key.removeprefix(_WRAPPED)
            for key, weight in loaded.named_parameters()
            if key in ours and not is_close(weight.detach(), ours[key])
        ]
        if changed:
            raise InputError(
                f"The run's {abridge(changed, 3)} is not what {name} has, so the adapter alone would be another "
                "model. Leave out --adapter."
            )

    def _load_base(self, name: str, **options: Any) -> Any:
        if not name or os.path.isfile(name):  # a config.json
            raise InputError(
                "The base was not loaded from a name or a folder, so nobody has it. Leave out --adapter."
            )
        if files.holds_result(name):
            return Weights(name).load(type(self.base), **options)[0]
        try:
            return type(self.base).from_pretrained(name, use_kernels=False, **options)
        except (OSError, ValueError) as error:
            if os.path.exists(name):
                raise InputError(
                    f"{name} has no weights to put an adapter on. Leave out --adapter."
                ) from None
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"The adapter cannot be checked against its base, {name}: {cause.rstrip('.')}. "
                "Export where the base can be loaded, or leave out --adapter."
            ) from None

    def write_merged(self, folder: Path, dtype: str) -> None:
        model = self.merged(dtype)
        for config in (model.config, model.config.get_text_config()):
            config.update({key: value for key, value in _AFTER_TRAINING.items() if hasattr(config, key)})
        model.save_pretrained(folder)
        model.config.dtype = getattr(torch, dtype)  # the library takes that of the first weight
        model.config.save_pretrained(folder)

    def merged(self, dtype: str) -> Any:
        """The plain model. It uses up this object."""
        model = self.base
        tied = getattr(model.config, "tie_word_embeddings", False)
        if self.about["adapters"]:
            self._merge(getattr(torch, dtype))
        elif dtype != self.exact_dtype():
            self._compare_with_base(getattr(torch, dtype))
        if tied and (head := model.get_output_embeddings()) is not None:
            embeddings = model.get_input_embeddings().weight
            # An adapter on only one of the two has parted them.
            model.config.tie_word_embeddings = torch.equal(head.weight, embeddings)
            if model.config.tie_word_embeddings:
                head.weight = embeddings
            else:
                model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, weight in model.named_parameters():
            if not any(part in name for part in exact):
                weight.data = rounded(name, weight.data, dtype)
            if weight.is_floating_point() and not weight.isfinite().all():
                raise InputError(
                    f"{name} is not finite in {dtype}. Name an earlier --checkpoint, or a wider --dtype."
                )
        model.config.dtype = getattr(torch, dtype)
        return model

    def _compare_with_base(self, dtype: torch.dtype) -> None:
        if not (name := self.about["name"]) or os.path.isfile(name):  # it began at random
            return
        cure = "Leaving out --dtype loses nothing."
        try:
            start = self._load_base(name, dtype="auto", local_files_only=True).state_dict()
        except (OSError, ValueError, RuntimeError):
            log.warning(f"Rounding can undo a short fine-tune, and {name} is not at hand to tell. {cure}")
            return
        rounding = _Rounding(dtype)
        for key, weight in self.base.named_parameters():
            if key in start and start[key].shape[1:] == weight.shape[1:] and weight.ndim:
                rows = min(len(weight), len(start[key]))
                rounding.add(start[key][:rows], weight.data[:rows])
        rounding.report(cure)

    def _merge(self, dtype: torch.dtype) -> None:
        tuner = hf_extra("peft").tuners.tuners_utils.BaseTunerLayer
        rounding = _Rounding(dtype)
        try:
            if self.model.active_peft_config.is_prompt_learning:
                raise NotImplementedError
            for layer in [each for each in self.base.modules() if isinstance(each, tuner)]:
                # In memory of its own, since it may be tied; and rounded once, a layer at a time.
                inner = layer.get_base_layer()
                own = dict(inner.named_parameters(recurse=False))
                for name, weight in own.items():
                    wide = torch.promote_types(weight.dtype, torch.float32)
                    setattr(inner, name, nn.Parameter(weight.to(wide, copy=True), False))
                layer.merge()
                for name, before in own.items():
                    weight = getattr(inner, name)
                    rounding.add(before.data, weight.data)
                    weight.data = weight.data.to(dtype)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that they are merged already
                self.model.merge_and_unload()
        except NotImplementedError:
            raise InputError("peft cannot merge this kind of adapter into its base. Add --adapter.") from None
        rounding.report("--adapter loses nothing.")
