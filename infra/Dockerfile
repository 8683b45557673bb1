# docker build -f infra/Dockerfile -t prospect .
# torch's default build is for CUDA 13 and needs driver 580. For an older driver, add
# --build-arg TORCH_INDEX_URL=URL, the package index of one of PyTorch's other builds, such as cu126.
# habitat-sim's packages are for Python 3.9, so it is installed in a separate environment.
FROM mambaorg/micromamba:2-debian12-slim
USER 0
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0 wget \
    && rm -rf /var/lib/apt/lists/*
RUN micromamba create -y -p /opt/habitat -c conda-forge -c aihabitat python=3.9 habitat-sim=0.3.3 headless \
    && micromamba create -y -p /opt/prospect -c conda-forge python=3.11 pip \
    && micromamba clean -ay

ENV PATH=/opt/prospect/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
WORKDIR /src
COPY . .
ARG TORCH_INDEX_URL=""
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX_URL" torch; \
    fi
# NVIDIA's container runtime mounts the EGL driver, but not always the vendor file that registers it.
RUN pip install --no-cache-dir --constraint constraints.txt '.[train]' \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json \
    && echo "export PATH=$PATH" > /etc/profile.d/prospect.sh
USER $MAMBA_USER_ID
WORKDIR /home/$MAMBA_USER
ENTRYPOINT []
