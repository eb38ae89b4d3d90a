"""vLLM's and SageMaker's routes for loading and unloading adapters, and SageMaker's header that picks one."""
