"""Labelled images from IDX files, `.npz` archives, CIFAR's binary batches and class folders."""

from edcap_dist.files.images.loading import is_image_source, load_images

__all__ = ["is_image_source", "load_images"]
