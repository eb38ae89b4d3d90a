"""From requests to tokens: admission, the scheduler, the slots and the device's thread."""
