# Any Debian or Ubuntu image whose python3 is 3.11 or newer, with venv, will do as the base.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG EXTRAS=all
RUN python3 -m venv /opt/dataservice
WORKDIR /source
COPY . .
RUN /opt/dataservice/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/dataservice /opt/dataservice
# All that the server writes lies in /state, so the rest may be read-only. Group 0 lets any other user run it too.
RUN useradd --uid 10001 --gid 0 --home-dir /state --no-create-home dataservice \
    && install -d -o 10001 -g 0 -m 0770 /state \
    && install -d /data
ENV PATH=/opt/dataservice/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/state/kernels \
    DATASERVICE_STATE_DIR=/state \
    DATASERVICE_HOST=0.0.0.0 \
    DATASERVICE_PORT=8000
USER 10001
WORKDIR /data
# Compiled for the CPU that builds the image. Another kind of CPU compiles its own on first start, and keeps them.
RUN umask 002 && python -c "from dataservice.transforms.fused import warm; warm()"
COPY deploy/healthcheck.py /opt/dataservice/healthcheck.py
VOLUME /state
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "/opt/dataservice/healthcheck.py"]
ENTRYPOINT ["dataservice"]
CMD ["serve"]
