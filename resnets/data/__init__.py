"""Reading, caching, ordering, preprocessing and augmentation of data sets."""
