# Runs the backend of ../compose.yaml on one NVIDIA GPU.
services:
  backend:
    image: tokenwire-backend-cuda
    build:
      target: backend-cuda
      args: [TORCH_INDEX_URL=]
    environment: [TOKENWIRE_DEVICE=cuda]
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
