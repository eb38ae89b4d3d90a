"""Finding, checking and describing models. Importing these modules never imports torch."""
