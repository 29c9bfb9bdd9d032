# BASE is any Debian or Ubuntu image that has Python 3.11 or later, or whose packages do.
ARG BASE=docker.io/library/python:3.13-slim
# `full` has every extra. `board` has none, and leaves out what the server never uses.
ARG VARIANT=full

FROM ${BASE} AS python
RUN command -v python3 || { apt-get update && apt-get install -y --no-install-recommends python3 ca-certificates; } \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
# The distribution's Python has its headers and `venv` in packages of their own.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev tini \
    $([ "$(command -v python3)" != /usr/bin/python3 ] || echo python3-dev python3-venv)
RUN python3 -m venv /opt/installer && python3 -m venv --without-pip /opt/opweave
ENV PIP="/opt/installer/bin/pip --python /opt/opweave/bin/python install --no-cache-dir --no-compile --no-deps"
ARG VARIANT
COPY deploy/image/requirements.lock /source/full.lock
COPY requirements.lock /source/board.lock
RUN $PIP --only-binary :all: -r /source/$VARIANT.lock
COPY pyproject.toml setup.py README.md /source/
COPY ops /source/ops
COPY server /source/server
# An install goes on when the C kernels do not compile. An image must not.
RUN $PIP /source && /opt/opweave/bin/python -B -c "import opweave.kernels._native"
COPY deploy/image/trim-packages /source/
RUN cd /opt/opweave/lib/python3*/site-packages && /source/trim-packages $VARIANT \
    && /opt/opweave/bin/python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash .
COPY deploy/image/tritonserver deploy/image/tensorflow_model_server deploy/image/opweave-* /opt/opweave/bin/

FROM python AS full
COPY --from=build /usr/bin/tini-static /usr/local/bin/tini
# Some bases, such as Ubuntu's, already have a user 1000.
RUN { getent passwd 1000 || useradd --uid 1000 --no-create-home --home-dir /tmp opweave; } \
    && mkdir -p /models /opt/tritonserver/bin \
    && ln -s /opt/opweave/bin/tritonserver /opt/tritonserver/bin/ \
    && ln -s /opt/opweave/bin/tensorflow_model_server /usr/bin/

FROM full AS trimmed
COPY deploy/image/trim-system /tmp/
RUN /tmp/trim-system

# A file that a later layer deletes still takes room, so this starts again from nothing.
FROM scratch AS board
COPY --from=trimmed / /

FROM ${VARIANT}
COPY --from=build /opt/opweave /opt/opweave
ENV PATH=/opt/opweave/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
# /tmp is the only place that is ever written to.
ENV HOME=/tmp OPWEAVE_HOST=0.0.0.0 OPWEAVE_METRICS_PORT=8002 PYTHONUNBUFFERED=1
USER 1000:1000
EXPOSE 8000 8001 8002 8500 8501
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["opweave-health"]
# PID 1 ignores the signals that it has no handler for yet, and inherits the orphans of Python models.
ENTRYPOINT ["tini", "--", "opweave-entrypoint"]
