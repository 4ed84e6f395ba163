"""Whether a metric's name says that its high or its low values are the better ones."""

import re
from difflib import get_close_matches
from typing import Literal

from onward.errors import InputError

Mode = Literal["min", "max"]

_HIGH = """acc accuracy precision recall sensitivity specificity f1 fbeta fscore auc auroc auprc ap map iou miou jaccard
dice bleu rouge rougel chrf meteor psnr ssim r2 mcc kappa corr correlation pearson spearman ndcg mrr reward success
exactmatch topk"""
_LOW = """loss error err nll perplexity ppl bpb bpc crossentropy kl mse rmse mae mape smape wer cer eer ece brier fid
lpips regret"""
_MODES: dict[str, Mode] = {**dict.fromkeys(_HIGH.split(), "max"), **dict.fromkeys(_LOW.split(), "min")}
# With one of these, the name is of something that was worked out from the metric.
_DERIVED = (
    r"\b(neg|negative|minus|inv|inverse|gap|drop|diff|delta|gain|reduction|ratio|std|var|variance|penalty)\b"
)
_PHRASES = {
    r"\bneg(ative)? log ?likelihood": "nll",
    r"\bexact match": "exactmatch",
    r"\bcross entropy": "crossentropy",
    r"\btop ?\d+": "topk",
    r"\b(m )?io u\b": "iou",
}


def of_name(metric: str) -> Mode | None:
    """By the last part of the name that is no index, since the one before it may name a set."""
    name = re.sub(r"(/\d+)+$", "", metric).rpartition("/")[2]
    text = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]", " ", name).lower()
    for phrase, word in _PHRASES.items():
        text = re.sub(phrase, word, text)
    modes = [
        mode for word in text.split() if (mode := _MODES.get(word) or _MODES.get(word.rstrip("0123456789")))
    ]
    if not modes or re.search(_DERIVED, text):
        return None
    # A dice_loss is a loss, but a loss_dice or an error_recall could be either.
    return modes[-1] if modes[-1] == "min" or "min" not in modes else None


def required(metric: str, section: str) -> Mode:
    """For `section.metric`, where `section.mode` is not given."""
    if mode := of_name(metric):
        return mode
    start, slash, last = metric.rpartition("/")
    meant = "".join(
        f" Did you mean {start}{slash}{word}?" for word in get_close_matches(last, _MODES, 1, 0.85)
    )
    raise InputError(
        f"{section}.metric={metric} does not say whether high or low is better. "
        f"Set {section}.mode=max or {section}.mode=min.{meant}"
    )


def describe_doubtful_mode(metric: str, mode: Mode) -> str | None:
    if of_name(metric) in (None, mode):
        return None
    kept, other = ("lowest", "max") if mode == "min" else ("highest", "min")
    return f"eval.mode is {mode}, so the {kept} {metric} counts as the best. If it is not, set eval.mode={other}."
