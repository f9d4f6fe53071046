# One image for the head and for CPU and GPU workers. From the project's root:
#   docker build -f cluster/Dockerfile -t REGISTRY/edcap-dist:0.1.0 .
# torch's wheels bring the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim-bookworm

# `ray up` reaches workers with ssh and rsync, KubeRay probes with wget, and LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash ray

COPY pyproject.toml constraints.txt README.md /opt/edcap-dist/
COPY edcap_dist /opt/edcap-dist/edcap_dist
# Add the libraries that your models need with --build-arg PACKAGES="xgboost onnx onnxruntime".
ARG PACKAGES=""
RUN pip install --no-cache-dir --constraint /opt/edcap-dist/constraints.txt "/opt/edcap-dist[gpu]" ${PACKAGES}

# Ray's Docker runner gives only --runtime=nvidia, which shows no GPU without NVIDIA_VISIBLE_DEVICES.
# Ray posts one usage report even when they are off, so that one goes nowhere.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=file:///dev/null \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 1000
WORKDIR /home/ray
