//! Every test, as modules of one binary. Those that need Kafka take its address from `BROKERS`.

mod bounds;
mod buckets;
mod changelog;
mod chaos;
mod cluster;
mod commands;
mod coverage;
mod differential;
mod embedded_log;
mod history;
mod json;
mod kafka_topics;
mod laws;
mod layout;
mod monitoring;
mod own_summary;
mod pipelines;
mod produce;
mod security;
mod simulation;
mod sql_files;
mod state;
mod stream_simulation;
mod streams;
mod support;
