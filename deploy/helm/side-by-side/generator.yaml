# With embedder.yaml, this fills the two cores of an inf2.8xlarge. docs/deploy.md has the commands.
model:
  id: Qwen/Qwen3-4B-Instruct-2507
neuron:
  resource: aws.amazon.com/neuroncore
  count: 1
resources:
  requests: {cpu: 12, memory: 64Gi}
settings:
  HF_NUM_CORES: 1
  MAX_BATCH_SIZE: 16
  MAX_TOTAL_TOKENS: 8192
