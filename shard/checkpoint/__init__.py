"""Finding, reading and checking the models that users bring. Nothing here imports torch."""
