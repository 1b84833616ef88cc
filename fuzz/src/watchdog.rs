//! Ends the process if a parser does not return, since a thread cannot be stopped.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, thread};

use crate::literal;

/// The input that is being parsed, and how many came before it.
type Case = Arc<Mutex<(u64, Vec<u8>)>>;

/// Owns a thread that looks at the current input at intervals, and ends the process if it sees the same
/// case twice.
pub(crate) struct Watchdog {
    case: Case,
    /// Dropping this sender ends the watchdog's thread.
    _leash: mpsc::Sender<()>,
}

impl Watchdog {
    pub(crate) fn start(name: String, patience: Duration) -> Self {
        let (case, (leash, tug)) = (Case::default(), mpsc::channel());
        let watched = Arc::clone(&case);
        thread::spawn(move || {
            let mut last = None;
            while tug.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                let (number, input) = &*watched.lock().unwrap();
                if last.replace(*number) == Some(*number) {
                    // `eprintln` would go to the test's captured output, which is never shown.
                    _ = writeln!(io::stderr(), "{name} hangs on {}", literal(input));
                    process::exit(1);
                }
            }
        });
        Self { case, _leash: leash }
    }

    /// Records that the parser is about to get `input`.
    pub(crate) fn begin(&self, input: &[u8]) {
        let mut case = self.case.lock().unwrap();
        case.0 += 1;
        input.clone_into(&mut case.1);
    }
}
