# On the node of a release of generator.yaml that is called chat.
beside: chat
model:
  id: sentence-transformers/all-MiniLM-L12-v2
neuron:
  resource: aws.amazon.com/neuroncore
  count: 1
resources:
  requests: {cpu: 8, memory: 16Gi}
settings:
  HF_TASK: feature-extraction
cache:
  size: 10Gi
