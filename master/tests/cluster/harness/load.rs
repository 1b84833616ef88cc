//! Writes to the volume `vol` in the background, and checks afterwards that none was lost.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Client, wait_until};

/// The pause between writes leaves the nodes time for what is being tested.
const PAUSE: Duration = Duration::from_millis(10);

/// Writers through every node, which give each key its own name as its value.
pub(crate) struct Load {
    stop: Arc<AtomicBool>,
    acknowledged: Arc<Mutex<Vec<String>>>,
    writers: Vec<JoinHandle<Vec<String>>>,
}

impl Load {
    pub(crate) fn start(nodes: Vec<Client>) -> Self {
        let (stop, acknowledged) =
            (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
        let writers = nodes.iter().chain(&nodes).cloned().enumerate().map(|(writer, node)| {
            let (stop, acknowledged) = (Arc::clone(&stop), Arc::clone(&acknowledged));
            thread::spawn(move || {
                let mut refused = Vec::new();
                for key in (0..100_000)
                    .map(|number| format!("{writer}-{number}"))
                    .take_while(|_| !stop.load(Ordering::Relaxed))
                {
                    let path = format!("/v1/volumes/vol/keys/{key}?timeout_ms=500");
                    match node.try_send("PUT", &path, &[], key.as_bytes()).map(|reply| reply.status)
                    {
                        Some(200) => acknowledged.lock().unwrap().push(key),
                        Some(504) => {}
                        Some(_) => refused.push(key),
                        None => thread::sleep(20 * PAUSE),
                    }
                    thread::sleep(PAUSE);
                }
                refused
            })
        });
        Self { writers: writers.collect(), stop, acknowledged }
    }

    pub(crate) fn wait_for_more(&self) {
        let count = || self.acknowledged.lock().unwrap().len();
        let target = count() + 200;
        wait_until("more writes", || count() >= target);
    }

    pub(crate) fn finish(self) -> Written {
        self.stop.store(true, Ordering::Relaxed);
        let refused = self.writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect();
        Written { acknowledged: self.acknowledged.lock().unwrap().clone(), refused }
    }
}

pub(crate) struct Written {
    acknowledged: Vec<String>,
    /// The keys whose writes were said not to be applied.
    refused: Vec<String>,
}

impl Written {
    pub(crate) fn check(&self, nodes: &[Client]) {
        let kept = self.acknowledged.iter().map(|key| (key, Some(key)));
        let expected: Vec<_> = kept.chain(self.refused.iter().map(|key| (key, None))).collect();
        thread::scope(|scope| {
            for (share, node) in
                expected.chunks(expected.len().div_ceil(24)).zip(nodes.iter().cycle())
            {
                scope.spawn(move || {
                    share.iter().for_each(|(key, value)| {
                        assert_eq!(node.read("vol", key).as_ref(), *value, "{key}")
                    })
                });
            }
        });
    }
}
