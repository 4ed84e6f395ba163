# Cross-entropy and accuracy. Batches are (inputs, labels).
_target_: onward.recipes.classify.Classify
label_smoothing: 0.0
