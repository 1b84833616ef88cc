//! Plumbing that knows nothing of clusters, volumes or keys.

pub(crate) mod deadline;
pub(crate) mod disk_space;
pub(crate) mod format;
pub(crate) mod record_file;
pub(crate) mod telemetry;
pub(crate) mod text_file;
pub(crate) mod timestamp;
pub(crate) mod tls;
