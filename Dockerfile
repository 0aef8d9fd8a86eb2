# doorkeep, with Node and uv for the servers that npx and uvx start.
#   docker build -t doorkeep .
#   docker run --rm -it -v "$PWD:/work" -v doorkeep:/home/doorkeep -e OPENROUTER_API_KEY doorkeep --model openrouter/MODEL-ID
FROM node:26-trixie-slim AS node

FROM python:3.15-slim-trixie

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git libatomic1 libstdc++6 \
    && rm -rf /var/lib/apt/lists/*

COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules/npm /usr/local/lib/node_modules/npm
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx

COPY . /opt/source
RUN python3 -m venv /opt/doorkeep \
    && /opt/doorkeep/bin/pip install --no-cache-dir --constraint /opt/source/constraints.txt "/opt/source[web]" uv==0.14.1

# UID 1000 is the first user's on most hosts, so a mounted directory stays writable.
RUN useradd --uid 1000 --create-home doorkeep
USER 1000
ENV PATH="/opt/doorkeep/bin:$PATH" HOME=/home/doorkeep
WORKDIR /work
ENTRYPOINT ["doorkeep"]
