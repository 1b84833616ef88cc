//! The ways in which a process is asked to stop.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Returns a future that resolves on SIGTERM or SIGINT, even if the signal comes before its first poll.
pub(crate) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Resolves when the other end of standard input is closed, as it is when its process dies.
pub(crate) async fn stdin_closed() {
    // An input that cannot be read is as good as closed.
    let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
}
