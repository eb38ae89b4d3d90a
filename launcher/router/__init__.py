"""TGI's own router as a child: finding it, starting it, and reading its log."""
