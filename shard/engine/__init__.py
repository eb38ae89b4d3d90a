"""From requests to tokens: admission, the scheduler, the cache and the device's thread."""
