"""Many requests to a service, for `batch` and the Python API: a private server, a URL or SageMaker."""
