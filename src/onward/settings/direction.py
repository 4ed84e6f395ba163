"""Whether `eval.mode` suits the name of `eval.metric`."""

import re

from onward.settings.schema import EvalSettings

_HIGH = re.compile(
    r"\b(acc|accuracy|precision|recall|specificity|f1|fbeta|auc|auroc|auprc|m?ap|m?io ?u|jaccard|dice|bleu|rouge|psnr"
    r"|ssim|r2|mcc|kappa|corr|correlation|pearson|spearman|ndcg|mrr|reward|success|exact match|top)\d*\b"
)
_LOW = re.compile(r"\b(loss|error|err|gap|drop|neg|negative)\b")


def describe_doubtful_mode(settings: EvalSettings) -> str | None:
    """A warning, if the lowest value of something like an accuracy would be called the best."""
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]", " ", settings.metric).lower()
    if settings.mode == "min" and _HIGH.search(words) and not _LOW.search(words):
        return (
            f"eval.mode is min, so the lowest {settings.metric} counts as the best. "
            "If higher is better, set eval.mode=max."
        )
    return None
