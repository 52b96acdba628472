# From the top of the repository: docker build --file deploy/Dockerfile --tag rouse:0.1.0 .

# This has Cargo and a C compiler. Its C library must be no newer than the next one's.
ARG BUILD_IMAGE=rust:1.95-slim-trixie
# This has the C library and certificates, and no shell.
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian13:nonroot

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package rouse && mkdir /state

FROM ${RUNTIME_IMAGE}
COPY --from=build /source/target/release/rouse /usr/local/bin/rouse
# A new Docker volume that is mounted here gets this directory's owner.
COPY --from=build --chown=65532:65532 /state /var/lib/rouse
# The user is given by number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 8080 8082 9082 9083 9084
ENTRYPOINT ["/usr/local/bin/rouse"]
