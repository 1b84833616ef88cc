//! Records the process's metrics, for Prometheus and for the status page.
//!
//! [`Telemetry::install`] sends every metric to two recorders: the Prometheus exporter, which keeps
//! them all, and the one in [`traffic`], which keeps the few that the status page plots. [`series`] has
//! the help text. A background task tidies the histograms on a timer, and a scrape reads `/proc`.

mod series;
mod traffic;

use std::time::Duration;

use anyhow::Result;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_process::Collector;
use metrics_util::layers::FanoutBuilder;

pub(crate) use traffic::Traffic;
use traffic::TrafficRecorder;

/// The upper bounds of the buckets of every histogram.
const BUCKET_SECONDS: [f64; 14] =
    [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0];
/// How often the exporter's upkeep runs. Its histograms keep every sample in memory until an upkeep or
/// a scrape.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// A handle for reading the metrics that the process has recorded.
#[derive(Clone)]
pub(crate) struct Telemetry {
    prometheus: PrometheusHandle,
    traffic: TrafficRecorder,
    dropped_log_lines: fn() -> u64,
}

impl Telemetry {
    /// Installs the recorders for the whole process. Call it before the Raft server starts, because the
    /// library obtains its metric handles at that point.
    pub(crate) fn install(dropped_log_lines: fn() -> u64) -> Result<Self> {
        let exporter = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.build_recorder();
        let (prometheus, traffic) = (exporter.handle(), TrafficRecorder::default());
        let both = FanoutBuilder::default().add_recorder(exporter).add_recorder(traffic.clone());
        metrics::set_global_recorder(both.build()).map_err(|error| anyhow::anyhow!("{error}"))?;
        series::describe();
        Collector::default().describe();
        let histograms = prometheus.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                histograms.run_upkeep();
            }
        });
        Ok(Self { prometheus, traffic, dropped_log_lines })
    }

    /// The counts that the status page plots.
    pub(crate) fn traffic(&self) -> Traffic {
        self.traffic.read()
    }

    /// Returns every series as text for Prometheus. It reads `/proc`, so it blocks.
    ///
    /// The series that `record_once` sets appear in this text only. The process's recorder cannot
    /// withdraw a series, so one that is labelled with a volume's name would outlive the volume there.
    pub(crate) fn render(&self, record_once: impl FnOnce()) -> String {
        Collector::default().collect();
        metrics::counter!("master_log_lines_dropped_total").absolute((self.dropped_log_lines)());
        let once = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&once, || {
            series::describe();
            record_once();
        });
        self.prometheus.render() + &once.handle().render()
    }
}
