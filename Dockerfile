# A plain build gives the `cpu` image. `--target cuda` adds torch, for NVIDIA GPUs and for training.
FROM python:3.14-slim-bookworm AS base
# Makers' USB3 Vision producers load the system's libusb.
RUN apt-get update && apt-get install -y --no-install-recommends libusb-1.0-0 \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 10001 pinpitch \
    && useradd --uid 10001 --gid pinpitch --home-dir /data --no-create-home pinpitch \
    && install -d -o pinpitch -m 700 /data
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE pinpitch.py ./
COPY camera camera
COPY models models
COPY service service
ENV GENICAM_GENTL64_PATH=/opt/producer PIP_NO_CACHE_DIR=1
# HTTPS, with a certificate that the first start writes to /data. Docker does not rotate the log by
# default: use deploy/compose.yaml, or run with --log-opt max-size=10m --log-opt max-file=5.
EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["pinpitch", "alive", "--port", "8000"]
ENTRYPOINT ["pinpitch"]
CMD ["serve", "--config", "/config/line.toml", "--data", "/data", "--host", "0.0.0.0", "--json-logs"]

FROM base AS cuda
RUN pip install --only-binary :all: --constraint constraints.txt '.[postgresql,torch]'
USER pinpitch
WORKDIR /data

# A build without --target gives the last stage.
FROM base AS cpu
RUN pip install --only-binary :all: --constraint constraints.txt '.[postgresql]'
USER pinpitch
WORKDIR /data
