# Build from the repository's root: docker build --platform linux/amd64 -f deploy/Dockerfile -t neuron-shard .

# The router embeds the Python that it was built with. TGI's Neuron image and the base below both have 3.10.
FROM ghcr.io/huggingface/text-generation-inference:3.3.5-neuron AS tgi

# The last AWS image that has transformers-neuronx.
FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.7.0-neuronx-py310-sdk2.25.0-ubuntu22.04

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /opt/neuron-shard

COPY --from=tgi /usr/local/bin/text-generation-router /usr/local/bin/text-generation-router
COPY pyproject.toml README.md LICENSE source/
COPY launcher source/launcher
COPY shard source/shard

# The SDK's packages work only as a set, so pip may add to them but not move them.
# The last three commands fail the build if the router, the launcher or its children cannot start.
RUN pip list --format=freeze \
        | grep -iE '^(torch|torch.xla|transformers|numpy|protobuf|[a-z_-]*neuron[a-z_-]*)==' > sdk.txt \
    && pip install --no-cache-dir --constraint sdk.txt "./source[neuron]" \
    && rm -r source \
    && text-generation-router --version \
    && neuron-shard --version \
    && python -c "import launcher.front.app, shard.jobs.merge, shard.server"

# The port and the hub cache are those of TGI's Neuron image.
ENV NEURON_SHARD_CONTAINER=1 \
    NEURON_SHARD_BACKEND=neuron \
    NEURON_SHARD_CACHE=/tmp/neuron-shard \
    HUGGINGFACE_HUB_CACHE=/tmp \
    PORT=80
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 80 8080

# The base image's health check, entrypoint and command are TorchServe's.
HEALTHCHECK NONE
ENTRYPOINT ["neuron-shard"]
CMD []
