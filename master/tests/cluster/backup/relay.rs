//! Stands between a command and a node, so that a test can act between two of its requests.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use crate::harness::{Process, wait_for};

/// Runs the command, which makes a connection for each request. `before` is told each one's number,
/// counting from 0, and says whether the node gets it.
pub(super) fn run(
    node: &str,
    words: &str,
    mut before: impl FnMut(usize, &Process) -> bool,
) -> (Option<i32>, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut command = Process::start(words.split(' ').chain(["--addr", &address]));
    for number in 0.. {
        let next = wait_for("a request, or the command's end", || match listener.accept() {
            Ok((client, _)) => Some(Some(client)),
            Err(_) => (!command.is_running()).then_some(None),
        });
        let Some(client) = next else { break };
        if before(number, &command) {
            splice(&client, &TcpStream::connect(node).unwrap());
        }
    }
    (command.exit_code(), command.output())
}

fn splice(one: &TcpStream, other: &TcpStream) {
    thread::scope(|scope| {
        for (mut from, mut to) in [(one, other), (other, one)] {
            to.set_nodelay(true).unwrap();
            scope.spawn(move || {
                _ = io::copy(&mut from, &mut to);
                _ = to.shutdown(Shutdown::Write);
            });
        }
    });
}
