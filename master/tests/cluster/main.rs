//! Tests of the `master` binary, as real processes on loopback.

mod admin;
mod connecting;
mod dev;
mod failures;
mod harness;
mod http;
mod keys;
mod samples;
mod starting;
