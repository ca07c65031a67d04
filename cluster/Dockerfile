# From the repository's root: docker build --file cluster/Dockerfile --tag idit-hoi:0.1.0 .
# torch's wheels bring CUDA, cuDNN and NCCL, so a host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# g++ is for torch.compile, wget for KubeRay's probes, and rsync and ssh for Ray's cluster launcher.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -r /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/idit-hoi/constraints.txt PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /opt/idit-hoi/
# The largest layer, which a change of our code leaves alone.
RUN pip install torch torchvision

ARG EXTRAS=s3
COPY pyproject.toml README.md LICENSE /opt/idit-hoi/
COPY hoi_core /opt/idit-hoi/hoi_core
COPY pipelines /opt/idit-hoi/pipelines
COPY jobs /opt/idit-hoi/jobs
RUN pip install "/opt/idit-hoi[$EXTRAS]"

RUN useradd --create-home --uid 1000 --shell /bin/bash hoi
USER 1000:1000
WORKDIR /home/hoi
ENV HOME=/home/hoi PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["hoi", "--help"]
