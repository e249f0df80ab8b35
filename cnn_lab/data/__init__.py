"""Each source yields uint8 images, labels and class names. Importing this loads nothing."""
