//! Tests of the `master` binary, as real processes on loopback.

mod access;
mod admin;
mod backup;
mod clocks;
mod commands;
mod connecting;
mod cubefs;
mod data;
mod dev;
mod disks;
mod failures;
mod harness;
mod help;
mod histories;
mod http;
mod monitoring;
mod nodes;
mod page;
mod placing;
mod recovery;
mod restarts;
mod samples;
mod security;
mod starting;
mod upgrades;
mod volumes;
