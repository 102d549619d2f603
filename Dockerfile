# docker build -t nybble .    See docs/deploy.md for the arguments.
#
# NVRTC and NCCL come as wheels and the container runtime brings the driver, so there is no CUDA toolkit.

ARG BASE=python:3.13-slim-trixie

FROM ${BASE} AS build
# cuda12, cuda13 or cpu.
ARG VARIANT=cuda12
# Further extras, with commas between them: ray, cublas, datasets.
ARG EXTRAS=""
WORKDIR /src
COPY . .
# Of what is removed, NVRTC's second build takes 110 MB and is never loaded.
RUN requirement="$(python deploy/requirement.py "$VARIANT" "$EXTRAS")" \
    && python -m venv /opt/nybble \
    && /opt/nybble/bin/pip install --no-cache-dir "$requirement" \
    && /opt/nybble/bin/pip uninstall --yes pip \
    && find /opt/nybble -name "libnvrtc*.alt.so*" -delete \
    && find /opt/nybble -path "*/numpy/*" -name tests -prune -exec rm -r {} +

# The CPU's kernels, for every instruction set of this architecture. The compiler stays in this stage.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && /opt/nybble/bin/nybble compile --device cpu --output /opt/nybble/kernels

# The arguments of `nybble compile`, such as "MODEL --arch sm_90". The secret is for a gated model's config.
ARG COMPILE=""
RUN --mount=type=secret,id=hf_token \
    if [ -n "$COMPILE" ]; then \
        HF_TOKEN_PATH=/run/secrets/hf_token /opt/nybble/bin/nybble compile $COMPILE --output /opt/nybble/kernels; \
    fi


FROM ${BASE}
# The base has no bytecode, and under a read-only root every process would compile the standard library anew.
# The home is root's, so that nothing is kept there. Group 0 may write /data, for platforms that choose the user.
RUN python -m compileall -q -x "site-packages|idlelib|tkinter|turtle|pydoc_data|/test/" \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && useradd --uid 10001 --user-group --no-create-home --no-log-init --home-dir /home/nybble nybble \
    && install -d /home/nybble \
    && install -d -o 10001 -g 0 -m 775 /data
COPY --from=build /opt/nybble /opt/nybble
COPY deploy/healthcheck.py /opt/nybble/healthcheck.py

# The host is the container's own network: what can reach the server is decided where the port is published.
ENV PATH=/opt/nybble/bin:$PATH \
    HOME=/home/nybble \
    HF_HOME=/data/huggingface \
    NYBBLE_CACHE_DIR=/data/cache \
    NYBBLE_KERNEL_DIR=/opt/nybble/kernels \
    NYBBLE_SERVE_HOST=0.0.0.0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /home/nybble
VOLUME /data
EXPOSE 23333

# The start period covers a download. It ends at the first success.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["python", "-IS", "/opt/nybble/healthcheck.py"]
ENTRYPOINT ["nybble"]
CMD ["serve"]
