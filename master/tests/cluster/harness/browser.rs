//! Drives headless Chromium through its DevTools protocol, which is JSON over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::PATIENCE;

/// Chromium reads descriptor 3 and writes 4. It runs as root only without its sandbox.
const LAUNCH: &str = "exec chromium-headless-shell --remote-debugging-pipe --no-sandbox \
    --disable-gpu --disable-background-networking --no-proxy-server --window-size=1280,1000 \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.*' --user-data-dir=profile \
    3<&0 4>&1 </dev/null >log 2>&1";
const RELOAD_ERRORS: [&str; 2] = ["target navigated", "context was destroyed"];

/// A browser with one tab.
pub(crate) struct Browser {
    process: Child,
    messages: Receiver<Value>,
    calls: u64,
    session: Option<Value>,
    events: Vec<Value>,
    folder: TempDir,
}

impl Browser {
    pub(crate) fn open(url: &str) -> Self {
        let (folder, (sender, messages)) = (TempDir::new().unwrap(), mpsc::channel());
        let mut shell = Command::new("sh");
        shell.args(["-c", LAUNCH]).current_dir(&folder).process_group(0);
        let mut process = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        thread::spawn(move || {
            let mut messages = output.split(0).map_while(Result::ok);
            messages.try_for_each(|it| sender.send(serde_json::from_slice(&it).ok()?).ok())
        });
        let mut browser =
            Self { process, messages, calls: 0, session: None, events: Vec::new(), folder };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attachment = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session =
            Some(browser.call("Target.attachToTarget", attachment)["sessionId"].take());
        for domain in ["Log", "Network", "Runtime"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        // If the browser has exited, the wait for its answer reports that.
        _ = self.process.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes());
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).unwrap_or_else(|_| {
                let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
                panic!("chromium-headless-shell did not answer {method}:\n{log}")
            });
            if message["id"] == self.calls {
                // A page that reloads takes the script that it is running with it.
                let is_cut_short = message["error"]["message"].as_str().is_some_and(|error| {
                    method == "Runtime.evaluate"
                        && RELOAD_ERRORS.iter().any(|it| error.contains(it))
                });
                assert!(message["error"].is_null() || is_cut_short, "{call}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    /// The value of some JavaScript, or null if it throws or the page reloads meanwhile.
    pub(crate) fn evaluate(&mut self, script: &str) -> Value {
        let call = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        self.call("Runtime.evaluate", call)["result"]["value"].take()
    }

    /// What is visible of an element, with one space for each run of white space.
    pub(crate) fn text(&mut self, selector: &str) -> String {
        let script = format!(
            "(it => it.checkVisibility() && it.innerText.replace(/\\s+/g, ' '))\
             (document.querySelector({selector:?}))"
        );
        self.evaluate(&script).as_str().unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub(crate) fn wait_for(&mut self, selector: &str, expected: &str) {
        let started = Instant::now();
        while !self.text(selector).contains(expected) {
            let page = self.text("body");
            assert!(started.elapsed() < PATIENCE, "no {expected:?} in {selector}: {page}");
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// Clicks so many pixels right of an element's top left corner, and just below it.
    pub(crate) fn click(&mut self, selector: &str, offset: u32) {
        let point = self.evaluate(&format!(
            "{{ const it = document.querySelector({selector:?}); it.scrollIntoView();
                const {{ x, y }} = it.getBoundingClientRect(); [x + {offset}, y + 5] }}"
        ));
        for kind in ["mousePressed", "mouseReleased"] {
            let (x, y) = (&point[0], &point[1]);
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    /// Types a line into whatever has the focus, and presses Enter.
    pub(crate) fn enter(&mut self, line: &str) {
        self.call("Input.insertText", json!({ "text": line }));
        self.call("Input.dispatchKeyEvent", json!({ "type": "char", "text": "\r" }));
    }

    /// The address of every request so far.
    pub(crate) fn requests(&self) -> Vec<&str> {
        let sent = self.events.iter().filter(|it| it["method"] == "Network.requestWillBeSent");
        sent.map(|event| event["params"]["request"]["url"].as_str().unwrap()).collect()
    }

    /// Uncaught exceptions, and what the page's policy has had to refuse.
    pub(crate) fn faults(&self) -> Vec<&Value> {
        let is_fault = |event: &&Value| {
            event["method"] == "Runtime.exceptionThrown"
                || event["params"]["entry"]["source"] == "security"
        };
        self.events.iter().filter(is_fault).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        self.process.wait().unwrap();
    }
}
