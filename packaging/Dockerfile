# From the top of the checkout: docker build -f packaging/Dockerfile -t millrace .
# For an NVIDIA GPU, add: --build-arg BUILDER=nvidia/cuda:12.8.1-devel-ubuntu24.04 --build-arg BASE=ubuntu:24.04
ARG BUILDER=debian:12
ARG BASE=debian:12-slim

FROM ${BUILDER} AS build
COPY . /source
WORKDIR /source
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates dpkg-dev file \
    && scripts/build package

FROM ${BASE}
COPY --from=build /source/build/millrace_*.deb /tmp/
RUN apt-get update && apt-get install --yes --no-install-recommends /tmp/millrace_*.deb \
    && rm -rf /tmp/millrace_*.deb /var/lib/apt/lists/*
ENV MILLRACE_ROOT=/model XDG_STATE_HOME=/state
EXPOSE 8000
ENTRYPOINT ["millrace"]
# It refuses to start without MILLRACE_API_KEY.
CMD ["serve", "--host", "0.0.0.0"]
