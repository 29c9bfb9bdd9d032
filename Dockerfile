# BASE is any Debian or Ubuntu image with Python 3.11 or later, its `venv` module and its C headers.
ARG BASE=docker.io/library/python:3.13-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev tini
RUN python3 -m venv /opt/installer && python3 -m venv --without-pip /opt/opweave
ENV PIP="/opt/installer/bin/pip --python /opt/opweave/bin/python install --no-cache-dir --no-compile --no-deps"
COPY deploy/image/requirements.lock /source/
RUN $PIP --only-binary :all: -r /source/requirements.lock
COPY pyproject.toml setup.py README.md /source/
COPY ops /source/ops
COPY server /source/server
# An install goes on when the C kernels do not compile. An image must not.
RUN $PIP /source && /opt/opweave/bin/python -B -c "import opweave.kernels._native"
# Only these wheels are stripped: they carry debug symbols, and `strip` can damage those that bundle libraries.
RUN cd /opt/opweave/lib/python3*/site-packages \
    && find numpy scipy -type d -name tests -prune -exec rm -r {} + \
    && rm -rf onnx/backend/test onnxruntime/transformers onnxruntime/capi/libonnxruntime.so.* \
    && find onnx uvloop -type f \( -name '*.h' -o -name '*.c' -o -name '*.cc' -o -name '*.cpp' \) -delete \
    && find aiohttp ml_dtypes uvloop -name '*.so' -exec strip --strip-debug {} + \
    && /opt/opweave/bin/python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash .
COPY deploy/image/tritonserver deploy/image/tensorflow_model_server deploy/image/opweave-* /opt/opweave/bin/

FROM ${BASE}
COPY --from=build /usr/bin/tini-static /usr/local/bin/tini
COPY --from=build /opt/opweave /opt/opweave
RUN useradd --uid 1000 --no-create-home --home-dir /tmp opweave \
    && mkdir -p /models /opt/tritonserver/bin \
    && ln -s /opt/opweave/bin/tritonserver /opt/tritonserver/bin/ \
    && ln -s /opt/opweave/bin/tensorflow_model_server /usr/bin/
# /tmp is the only place that is ever written to.
ENV PATH=/opt/opweave/bin:$PATH HOME=/tmp OPWEAVE_HOST=0.0.0.0 OPWEAVE_METRICS_PORT=8002 PYTHONUNBUFFERED=1
USER 1000:1000
EXPOSE 8000 8001 8002 8500 8501
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["opweave-health"]
# PID 1 ignores the signals that it has no handler for yet, and inherits the orphans of Python models.
ENTRYPOINT ["tini", "--", "opweave-entrypoint"]
