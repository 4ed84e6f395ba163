# Images in a folder for each class.
_target_: onward.recipes.image_folder.image_folder
path: ???           # holds the class folders, or train/ and val/ that do
size: 32            # images are scaled and cropped to a square
channels: 3         # 1: grey
val_fraction: 0.1   # of each class, unless there is a validation folder
val_path: null
test_path: null     # images to predict; those in class folders are scored at the end
flip: false         # mirror half of the training images
shift: 0            # move each by up to this many pixels
balanced: false     # draw every class equally often
