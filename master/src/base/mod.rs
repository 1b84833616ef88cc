//! General utilities that know nothing of clusters, volumes or keys. This is the lowest layer, so it
//! imports no other folder of the master.
//!
//! - [`format`](mod@format) encodes values as versioned bytes, and [`record_file`] keeps one such value
//!   in a file. [`text_file`] reads the files that an operator writes.
//! - [`deadline`] limits how long a request takes, and [`timestamp`] represents wall-clock time.
//! - [`disk_space`] measures a file system and claims room on it.
//! - [`telemetry`] records metrics, and [`tls`] sets up the server side of HTTPS.
//!
//! `record_file`, `text_file`, `disk_space` and `telemetry` do blocking I/O. `deadline`, `timestamp`,
//! `telemetry` and `tls` read clocks.

pub(crate) mod deadline;
pub(crate) mod disk_space;
pub(crate) mod format;
pub(crate) mod record_file;
pub(crate) mod telemetry;
pub(crate) mod text_file;
pub(crate) mod timestamp;
pub(crate) mod tls;
