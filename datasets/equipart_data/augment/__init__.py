"""Batched augmentation on the device: crops, their random parameters, resampling and colour."""
