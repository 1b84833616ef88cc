//! These tests wait for locks, list them, and run commands under them.

use std::fs;

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Volume, column, succeeded};
use crate::harness::{
    Client, Cluster, OpenRequest, Process, command, credential, wait_for, wait_until,
};

impl Volume {
    /// Sends a request that waits for `job`, and returns once it has a place in the queue.
    fn wait_as(&self, owner: &str, headers: &str) -> OpenRequest {
        let before = self.node.metric("master_lock_waiters").unwrap();
        let body = json!({ "owner": owner, "ttl_ms": 600_000, "wait_ms": 600_000 }).to_string();
        let request = OpenRequest::send(
            &self.node,
            &format!("POST {}", self.path("locks/job")),
            headers,
            &body,
        );
        self.node.wait_for_metric("master_lock_waiters", before + 1.0);
        // This write follows the waiter's own through the log.
        self.next_id("barrier");
        request
    }

    fn release(&self, owner: &str) {
        assert_eq!(self.send("DELETE", &format!("locks/job?owner={owner}"), &[], &[]).status, 200);
    }
}

fn answer(mut request: OpenRequest) -> Value {
    request.paragraph();
    serde_json::from_str(&request.paragraph().concat()).unwrap()
}

#[test]
fn waiters_on_any_nodes_get_a_lock_in_turn_with_growing_tokens() {
    let cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=1&replicaNum=1");
    let mut holder = ("first", volume.lock_for_a_day("job", "first"));
    let waiters = [("ann", 2), ("bob", 3), ("cat", 2), ("dan", 1), ("eve", 3)];
    for (owner, request) in
        waiters.map(|(owner, id)| (owner, volume.through(&cluster.node(id)).wait_as(owner, "")))
    {
        volume.release(holder.0);
        volume.post("locks/job", json!({ "owner": "pushy", "ttl_ms": 1000 })).assert_error(
            409,
            "lock_held",
            "",
        );
        let lock = answer(request);
        assert!(lock["owner"] == owner && lock["token"].as_u64() > Some(holder.1), "{lock}");
        holder = (owner, lock["token"].as_u64().unwrap());
    }
    let late = json!({ "owner": "late", "ttl_ms": 1000, "wait_ms": 300 });
    volume.post("locks/job", late).assert_error(409, "lock_held", "eve holds");
}

#[test]
fn a_waiter_that_hangs_up_or_whose_node_dies_or_whose_grant_ends_never_keeps_the_lock() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    let volume = Volume::create(&node, "vol", "dpCount=1");
    let user = |words: &str| command(&node.address, &format!("user {words} --json"));
    let bearer = format!("Authorization: Bearer {}\r\n", credential(&user("create ann").parse()));
    user("grant ann vol write").text();
    volume.lock_for_a_day("job", "first");
    let (gone, revoked) = (volume.wait_as("gone", ""), volume.wait_as("revoked", &bearer));
    let _dead = volume.through(&cluster.node(3)).wait_as("dead", "");
    let patient = volume.through(&cluster.node(2)).wait_as("patient", "");

    drop(gone);
    user("revoke ann vol").text();
    assert_eq!(answer(revoked)["error"], "unauthorized");
    node.wait_for_metric("master_lock_waiters", 0.0);
    cluster.kill([3]);
    // The first's lease runs out, with no release.
    volume.insist::<Value>("locks/job", r#"{"owner": "first", "ttl_ms": 100}"#);
    assert_eq!(answer(patient)["owner"], "patient");
}

#[test]
fn locks_are_listed_in_pages_and_a_wrong_token_is_refused() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    let volume = Volume::create(&node, "vol", "dpCount=3");
    let tokens = ["a/1", "a/2", "a/3", "b"].map(|name| volume.lock_for_a_day(name, "ann"));
    let get = |rest: &str| succeeded(volume.send("GET", rest, &[], &[]));
    let page = get("locks?prefix=a/&limit=2");
    let rest = get(&format!("locks?cursor={}", page["cursor"].as_str().unwrap()));
    assert_eq!(
        [&page, &rest].map(|it| column(&it["items"], "token")),
        [json!(tokens[..2]), json!([tokens[2]])]
    );
    assert_eq!((&rest["items"][0]["name"], &rest["cursor"]), (&json!("a/3"), &Value::Null));
    assert_eq!(
        column(&command(&node.address, "lock list vol --prefix b --json").json(), "owner"),
        json!(["ann"])
    );

    let wrong = tokens[3] + 1;
    volume.post("locks/b", json!({ "owner": "ann", "ttl_ms": 100, "token": wrong })).assert_error(
        412,
        "precondition_failed",
        "token",
    );
    let release =
        |token| volume.send("DELETE", &format!("locks/b?owner=ann&token={token}"), &[], &[]).status;
    assert_eq!([wrong, tokens[3]].map(release), [412, 200]);
}

fn run_locked(node: &Client, flags: &str, script: &str) -> Process {
    let words = format!("lock run vol job --addr {} {flags}-- sh -c", node.address);
    Process::start(words.split(' ').chain([script]))
}

#[test]
fn lock_run_keeps_commands_apart_and_passes_on_their_exit_codes() {
    let cluster = Cluster::start(1);
    let (node, file) = (cluster.node(1), cluster.data_folder(1).with_file_name("turns"));
    let volume = Volume::create(&node, "vol", "");
    let script = format!(
        "exec >> {}; echo $MASTER_LOCK_TOKEN; sleep 0.1; echo $MASTER_LOCK_TOKEN; exit 7",
        file.display()
    );
    for mut process in [(); 4].map(|()| run_locked(&node, "", &script)) {
        assert_eq!(process.exit_code(), Some(7));
    }
    let tokens = fs::read_to_string(file)
        .unwrap()
        .lines()
        .map(|it| it.parse::<u64>().unwrap())
        .collect_vec();
    assert!(tokens.is_sorted() && tokens.iter().dedup().count() == 4, "{tokens:?}");

    volume.lock_for_a_day("job", "ann");
    run_locked(&node, "--wait 200ms ", "true").assert_exits(1, "ann holds the lock");
}

#[test]
fn lock_run_stops_its_command_and_all_that_it_started_when_it_is_stopped_killed_or_loses_the_lock()
{
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    Volume::create(&node, "vol", "");
    let start = || {
        let process =
            run_locked(&node, "--ttl 5s ", "trap '' TERM; sleep 100 & trap - TERM; echo $!; wait");
        let child = wait_for("the command to start", || process.output().trim().parse().ok());
        (process, child)
    };
    let (mut stopped, child) = start();
    assert_eq!(stopped.terminate(), Some(128 + 15));
    wait_for_end(child);
    let (mut killed, child) = start();
    killed.kill();
    wait_for_end(child);
    let (bereft, child) = start();
    cluster.kill([1]);
    bereft.assert_exits(4, "the lock was lost");
    wait_for_end(child);
}

fn wait_for_end(child: u32) {
    wait_until("the command's child to end", || {
        fs::read_to_string(format!("/proc/{child}/stat")).map_or(true, |it| it.contains(") Z"))
    });
}

#[test]
fn a_waiter_whose_node_is_cut_off_is_told_so() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=1");
    volume.lock_for_a_day("job", "first");
    let waiters = ["ann", "bob"].map(|owner| volume.wait_as(owner, ""));
    cluster.kill([2, 3]);
    for error in waiters.map(|request| answer(request)["error"].take()) {
        assert!(
            error == "no_leader" || error == "outcome_unknown" || error == "overloaded",
            "{error}"
        );
    }
}
