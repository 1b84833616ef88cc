//! Tests of the `master` binary, as real processes on loopback.

mod admin;
mod connecting;
mod data;
mod dev;
mod failures;
mod harness;
mod http;
mod samples;
mod starting;
