# MNIST, Fashion-MNIST and the like. The test images are the validation set.
_target_: onward.recipes.idx.idx
path: ???         # the folder of the four IDX files, gzipped or not
test_path: null   # images to predict: an IDX file, or a folder of image files
flip: false       # mirror half of the training images
shift: 0          # move each by up to this many pixels
