FROM python:3.12-slim AS build

# Add `validate` for TVM, which CPU, CUDA and MetaSchedule records need. VTA records do not.
ARG EXTRAS=postgres,celery

RUN python -m venv --without-pip /opt/tophub
COPY . /source
RUN pip --python /opt/tophub/bin/python install --no-cache-dir "/source[${EXTRAS}]"


FROM python:3.12-slim

RUN useradd --uid 10001 --no-create-home --home-dir /data --shell /usr/sbin/nologin tophub \
    && install --directory --owner tophub --group tophub /data
COPY --from=build /opt/tophub /opt/tophub
ENV PATH=/opt/tophub/bin:$PATH \
    TOPHUB_HOME=/data

USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tophub"]
CMD ["serve", "--host", "0.0.0.0"]
