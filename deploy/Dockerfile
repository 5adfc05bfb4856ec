# From the repository's root: docker build -f deploy/Dockerfile -t plait .
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
ARG EXTRAS=cache,export,s3
COPY . /src
RUN python -m venv /opt/plait && /opt/plait/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/plait /opt/plait
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home plait \
    && install -d -o plait -g plait -m 0700 /var/lib/plait /etc/plait
ENV PATH=/opt/plait/bin:$PATH \
    PLAIT_DATA=/var/lib/plait/data \
    PLAIT_CONFIG=/etc/plait/plait.toml \
    PLAIT_LISTEN=0.0.0.0:9092 \
    PLAIT_HTTP=0.0.0.0:9093 \
    PLAIT_LOG_FORMAT=json
USER 10001:10001
VOLUME /var/lib/plait
EXPOSE 9092 9093
ENTRYPOINT ["plait"]
CMD ["serve"]
