# The `master` binary, run by a user that is not root. From the top of the repository:
#   docker build -f deploy/Dockerfile -t raftstore .

ARG BUILD_IMAGE=rust:1.95-bookworm
# Any image will do that has libgcc, and a glibc as new as the build image's. No shell is needed.
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package raftstore-master && mkdir /empty

FROM ${RUNTIME_IMAGE}
COPY --from=build /src/target/release/master /usr/local/bin/master
# A new volume takes this folder's owner.
COPY --from=build --chown=10001:10001 /empty /data
# `[::]` takes IPv4 as well as IPv6.
ENV MASTER_LISTEN=[::]:17010 MASTER_DATA_DIR=/data
USER 10001:10001
VOLUME /data
EXPOSE 17010/tcp 17010/udp
ENTRYPOINT ["master"]
CMD ["serve"]
