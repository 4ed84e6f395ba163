# A multilayer perceptron that classifies.
_target_: onward.recipes.classifiers.MLP
hidden: [256, 128]
dropout: 0.0
input_shape: null   # null: the data's
num_classes: null   # null: the data's
