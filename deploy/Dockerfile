# From the top of the checkout: docker build -f deploy/Dockerfile -t finitewatch:0.1.0 .

ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
COPY pyproject.toml hatch_build.py README.md LICENSE /src/
COPY docs /src/docs
COPY finitewatch /src/finitewatch
# The image has no compiler. nkeys is pure Python, and is published only as source.
RUN python -m venv /opt/finitewatch \
    && /opt/finitewatch/bin/pip install --no-cache-dir --only-binary :all: --no-binary nkeys \
        '/src[nats,node]'

FROM ${BASE}
RUN groupadd --gid 10001 finitewatch \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /var/lib/finitewatch finitewatch \
    && install -d -o 10001 -g 10001 -m 750 /var/lib/finitewatch
COPY --from=build /opt/finitewatch /opt/finitewatch
# Only /var/lib/finitewatch and /tmp are written, so the rest can be read-only.
ENV PATH=/opt/finitewatch/bin:$PATH \
    XDG_STATE_HOME=/var/lib \
    MPLCONFIGDIR=/tmp/matplotlib
# Numeric, so that Kubernetes can verify that the user is not root.
USER 10001:10001
VOLUME /var/lib/finitewatch
EXPOSE 19410 19411
ENTRYPOINT ["finitewatch"]
# The daemon refuses these addresses until it is given a config with keys, or --insecure.
CMD ["serve", "--listen", "tcp://0.0.0.0:19410", "--http", "0.0.0.0:19411"]
