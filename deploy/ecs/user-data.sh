#!/bin/bash
# For the image of deploy/Dockerfile. With Dockerfile.libnrt, leave the change of driver out.
# User data for the ECS-optimised Amazon Linux 2023 Neuron image. It has not been tried on AWS.
# That image comes with the newest Neuron driver, and driver 2.29 refuses the runtime in our container.
# This replaces it with the driver of SDK 2.25. The ECS agent starts only after user data has ended.
set -euo pipefail

echo "ECS_CLUSTER=CLUSTER" >>/etc/ecs/ecs.config

# AWS removes this repository when it builds the image.
cat >/etc/yum.repos.d/neuron.repo <<'END'
[neuron]
name=AWS Neuron
baseurl=https://yum.repos.neuron.amazonaws.com
gpgkey=https://yum.repos.neuron.amazonaws.com/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB
enabled=0
END

# Given an exact version, dnf downgrades if it has to. The driver is built against the kernel's headers.
dnf install --assumeyes "kernel-devel-uname-r = $(uname -r)"
modprobe --remove neuron
dnf install --assumeyes --enablerepo=neuron aws-neuronx-dkms-2.23.9.0
modprobe neuron
modinfo --field version neuron
