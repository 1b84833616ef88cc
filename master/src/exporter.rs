//! The process's recorder of metrics, and their text for Prometheus.

use std::sync::OnceLock;
use std::time::Duration;

use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use metrics_process::Collector;

use crate::{logging, series};

const BUCKET_SECONDS: [f64; 14] =
    [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0];
/// Histograms keep every sample until an upkeep or a scrape.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Like the recorder that it reads, it is the process's.
static EXPORTER: OnceLock<PrometheusHandle> = OnceLock::new();

/// It must come before the server starts, since the library takes its handles then.
pub(crate) fn install() -> Result<(), BuildError> {
    let handle = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
    let exporter = EXPORTER.get_or_init(|| handle);
    series::describe();
    Collector::default().describe();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            exporter.run_upkeep();
        }
    });
    Ok(())
}

/// Sets the series that are about the process. It reads `/proc`, so it blocks.
pub(crate) fn measure_process() {
    Collector::default().collect();
    metrics::counter!("master_log_lines_dropped_total").absolute(logging::dropped_lines());
}

/// The text of the series that `record` sets, for one scrape only. The process's recorder cannot
/// withdraw a series, so one with a volume's name would outlive the volume there.
pub(crate) fn render_once(record: impl FnOnce()) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        series::describe();
        record();
    });
    recorder.handle().render()
}

pub(crate) fn render() -> String {
    EXPORTER.get().map(PrometheusHandle::render).unwrap_or_default()
}
