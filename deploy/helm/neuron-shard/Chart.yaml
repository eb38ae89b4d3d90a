apiVersion: v2
name: neuron-shard
description: Serves a language model on AWS Inferentia2 over TGI's and OpenAI's HTTP APIs
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
