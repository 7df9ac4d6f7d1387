# Five images, each built from the repository's root:
#   docker build -f deploy/docker/Dockerfile --target frontend -t tokenwire-frontend .
# and likewise backend-cpu and backend-cuda. They run as user 10001 and write only under /tmp and /cache.
# serve-cpu and serve-cuda take the place of vLLM's image, so they have its entry points, user and cache folder.
#
# tests/deploy/test_images.py runs the RUN lines of the *-build stages outside Docker, so those
# lines must need nothing but Python, a C compiler and $VENV.

FROM python:3.11-bookworm AS source
ARG VENV=/opt/tokenwire
ENV VENV=$VENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./
RUN python -m venv $VENV

FROM source AS frontend-build
COPY deploy/docker/frontend-requirements.txt ./
RUN $VENV/bin/pip install --constraint constraints.txt --requirement frontend-requirements.txt
COPY . ./
RUN $VENV/bin/pip install --no-deps .

FROM source AS backend-build
# For backend-cpu, pass PyTorch's index of CPU wheels: the default wheel brings several GB of CUDA libraries.
ARG TORCH_INDEX_URL=
RUN $VENV/bin/pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--extra-index-url $TORCH_INDEX_URL} torch
COPY . ./
RUN $VENV/bin/pip install --constraint constraints.txt '.[tracing]'

FROM backend-build AS serve-build
RUN $VENV/bin/pip install --no-deps ./deploy/docker/vllm-names

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp tokenwire && install -d -o 10001 -g 10001 /cache
# USER is set because torch asks for the user's name, and a cluster may run the image under a nameless id.
ENV PATH=/opt/tokenwire/bin:$PATH HOME=/tmp USER=tokenwire PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 \
    HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton HF_HUB_DISABLE_TELEMETRY=1 TOKENWIRE_HOST=0.0.0.0
WORKDIR /tmp
ENTRYPOINT ["tokenwire"]

FROM runtime AS frontend
COPY --from=frontend-build /opt/tokenwire /opt/tokenwire
USER 10001:10001
EXPOSE 8000 50051
CMD ["frontend"]

FROM runtime AS backend-cpu
COPY --from=backend-build /opt/tokenwire /opt/tokenwire
USER 10001:10001
EXPOSE 8001 50052
CMD ["backend"]

FROM runtime AS cuda-runtime
# Triton compiles its launchers at run time. torch's wheels hold the CUDA libraries, and the host gives the driver.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM cuda-runtime AS backend-cuda
COPY --from=backend-build /opt/tokenwire /opt/tokenwire
USER 10001:10001
EXPOSE 8001 50052
CMD ["backend"]

FROM runtime AS serve-cpu
COPY --from=serve-build /opt/tokenwire /opt/tokenwire
ENV HOME=/root HF_HOME=/root/.cache/huggingface TRITON_CACHE_DIR=/tmp/triton
EXPOSE 8000 50051
ENTRYPOINT ["tokenwire", "serve"]

FROM cuda-runtime AS serve-cuda
COPY --from=serve-build /opt/tokenwire /opt/tokenwire
ENV HOME=/root HF_HOME=/root/.cache/huggingface TRITON_CACHE_DIR=/tmp/triton
EXPOSE 8000 50051
ENTRYPOINT ["tokenwire", "serve"]
