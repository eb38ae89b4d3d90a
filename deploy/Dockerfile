# Build from the repository's root:
#   docker build --platform linux/amd64 --provenance=false -f deploy/Dockerfile -t neuron-shard .

# The router embeds the Python that it was built with, so both images must have Python 3.10.
ARG TGI_IMAGE=ghcr.io/huggingface/text-generation-inference:3.3.6-neuron
# The last AWS image that has transformers-neuronx.
ARG BASE_IMAGE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.7.0-neuronx-py310-sdk2.25.0-ubuntu22.04

FROM ${TGI_IMAGE} AS tgi
FROM ${BASE_IMAGE}

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /opt/neuron-shard

COPY --from=tgi /usr/local/bin/text-generation-router /usr/local/bin/text-generation-router
COPY pyproject.toml setup.py README.md LICENSE source/
COPY launcher source/launcher
COPY neuron_shard source/neuron_shard
COPY shard source/shard

# --build-arg EXTRAS=[tracing] adds what --otlp-endpoint needs behind the built-in front.
ARG EXTRAS=""
# --build-arg GIT_SHA=$(git rev-parse HEAD) is the commit that /info gives.
ARG GIT_SHA=""
# The base has the SDK, whose packages work only as a set, so pip may add to them but not move them.
# The last three commands fail the build if the router, the launcher or its children cannot start.
RUN pip list --format=freeze \
        | grep -iE '^(torch|torch.xla|transformers|numpy|protobuf|[a-z_-]*neuron[a-z_-]*)==' > sdk.txt \
    && NEURON_SHARD_BUILD_COMMIT="${GIT_SHA}" \
        pip install --no-cache-dir --constraint sdk.txt "./source${EXTRAS}" \
    && rm -r source \
    && text-generation-router --version \
    && neuron-shard --version \
    && python -c "import launcher.front.app, neuron_shard.llm, shard.jobs.merge, shard.server"

# The port and the hub cache are those of TGI's Neuron image. The base points TEMP outside /tmp.
ENV NEURON_SHARD_CONTAINER=1 \
    NEURON_SHARD_BACKEND=neuron \
    NEURON_SHARD_CACHE=/tmp/neuron-shard \
    HUGGINGFACE_HUB_CACHE=/tmp \
    HF_XET_CACHE=/tmp/xet \
    TEMP=/tmp \
    PORT=80

# An engine that does not fit the base's library or compiler fails here, and not on the first deployment.
ARG CHECKED_ENGINES=library,native
COPY deploy/check_compiler.py ./
# libneuronxla may make /tmp/no-user, in which a container of another user could then not compile.
RUN python check_compiler.py --engines "${CHECKED_ENGINES}" && rm -rf /tmp/no-user

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 80 8080

# The base image's health check, entrypoint and command are TorchServe's.
HEALTHCHECK NONE
ENTRYPOINT ["neuron-shard"]
CMD []
