//! These tests check what the probes, the status, the metrics and the log tell an operator.

mod lagging;
mod log;
mod metrics;
mod probes;
