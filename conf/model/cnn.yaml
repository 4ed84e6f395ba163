# A small convolutional network with BatchNorm that classifies images.
_target_: onward.recipes.classifiers.CNN
channels: [32, 64, 128]   # one stage each; a stage halves the image
dropout: 0.0
input_shape: null         # null: the data's
num_classes: null         # null: the data's
