"""The files behind adapters that are loaded while serving: their root, their checks and their record."""
