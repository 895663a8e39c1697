FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libclang-dev
WORKDIR /rekap
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 999 --create-home --home-dir /var/lib/rekap rekap
COPY --from=build /rekap/target/release/rekap /usr/local/bin/
USER rekap
WORKDIR /var/lib/rekap
VOLUME /var/lib/rekap
EXPOSE 7420
ENTRYPOINT ["rekap"]
