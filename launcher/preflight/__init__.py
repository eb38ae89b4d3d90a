"""The checks that `doctor` prints, and that `serve` and `export` run before they read any weights."""
