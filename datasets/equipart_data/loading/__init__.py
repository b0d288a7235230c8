"""From stored images to batches of pixels on the device: decoding, the cache, workers, the loader and the sampler."""
