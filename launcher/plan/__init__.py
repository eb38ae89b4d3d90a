"""From settings and a model to one resolved plan."""
