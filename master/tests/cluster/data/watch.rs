//! These tests watch keys, on the wire and through the client.

use std::collections::BTreeMap;
use std::thread;

use itertools::Itertools;
use raftstore_api::data::WatchRequest;
use raftstore_client::{Event, Stream, TryStreamExt};
use serde_json::{Value, json};

use super::{Volume, put};
use crate::harness::{Cluster, OpenRequest, assert_says, command, credential, finish, wait_for};
use crate::reshaping::{ids, reshape};

/// A watch as curl or a browser sees it.
struct Watch {
    request: OpenRequest,
    cursor: Option<String>,
}

impl Volume {
    #[track_caller]
    fn watch(&self, query: &str, headers: &str) -> Watch {
        wait_for("a watch", || {
            let mut request = OpenRequest::send(
                &self.node,
                &format!("GET {}?{query}", self.path("watch")),
                headers,
                "",
            );
            let head = request.paragraph().join("\n");
            (!head.contains(" 503 ")).then(|| {
                assert_says(&head, "content-type: text/event-stream");
                Watch { request, cursor: None }
            })
        })
    }
}

impl Watch {
    /// The next event's name and data, or `ended` and the reason.
    fn next(&mut self) -> (String, Value) {
        loop {
            let lines = self.request.paragraph();
            assert!(!lines.is_empty(), "the stream has ended with no reason");
            let field = |name: &str| {
                lines.iter().find_map(|line| Some(line.strip_prefix(name)?.to_owned()))
            };
            self.cursor = field("id: ").or(self.cursor.take());
            if let Some(reason) = field(": ended: ") {
                return ("ended".to_owned(), reason.into());
            } else if let Some(name) = field("event: ") {
                return (name, serde_json::from_str(&field("data: ").unwrap()).unwrap());
            }
        }
    }

    /// The next events, each as its name and its key.
    fn take(&mut self, count: usize) -> String {
        let show = |(name, data): (String, Value)| {
            data["key"].as_str().map_or(name.clone(), |key| format!("{name} {key}"))
        };
        (0..count).map(|_| show(self.next())).join(", ")
    }

    #[track_caller]
    fn assert_ends(&mut self, cause: &str) {
        let (name, reason) = self.next();
        assert_eq!(name, "ended", "{reason}");
        assert_says(reason.as_str().unwrap(), cause);
    }
}

#[test]
fn a_watch_lists_the_keys_and_then_their_changes_and_its_cursor_is_good_on_any_node() {
    let cluster = Cluster::start(3);
    let node = cluster.node(1);
    // With one replica, two of the nodes have none.
    let volume = Volume::create(&node, "vol", "dpCount=1&replicaNum=1");
    let version = node.write("vol", "a/1%0A", "one");
    node.write("vol", "b", "");
    let mut watches = cluster
        .nodes()
        .iter()
        .map(|it| volume.through(it).watch("prefix=a/&initial=true", ""))
        .collect_vec();
    for watch in &mut watches {
        assert_eq!(
            watch.next(),
            ("put".into(), json!({ "key": "a/1\n", "value": "b25l", "version": version }))
        );
        assert_eq!((watch.cursor.clone(), watch.take(1)), (None, "synced".into()));
    }
    let first = watches[0].cursor.clone().unwrap();

    node.write("vol", "b", "");
    node.write("vol", "a/2?ttl_ms=100", "");
    watches.iter_mut().for_each(|watch| assert_eq!(watch.take(2), "put a/2, delete a/2"));
    let second = watches[0].cursor.clone().unwrap();
    volume.batch([json!({ "op": "delete_range", "start": "" })]);
    let (name, data) = watches.iter_mut().map(Watch::next).all_equal_value().unwrap();
    assert!(
        name == "delete" && data["value"].is_null() && data["version"].as_u64() > Some(version),
        "{data}"
    );

    for other in cluster.nodes().iter().map(|it| volume.through(it)) {
        assert_eq!(
            other.watch(&format!("cursor={first}"), "").take(4),
            "put a/2, delete a/2, delete a/1\n, synced"
        );
        let mut browser =
            other.watch("prefix=a/&initial=true", &format!("Last-Event-ID: {second}\r\n"));
        assert_eq!(browser.take(2), "delete a/1\n, synced");
    }

    let refusal = |query: &str| volume.send("GET", &format!("watch?{query}"), &[], &[]);
    refusal(&format!("prefix=b&cursor={first}")).assert_error(400, "bad_request", "another prefix");
    refusal(&format!("cursor={}", &first[1..])).assert_error(400, "bad_request", "damaged");
    refusal("consistency=stale").assert_error(400, "bad_request", "cannot be stale");
    node.delete_volume("vol");
    watches.iter_mut().for_each(|watch| watch.assert_ends("volume"));
    Volume::create(&node, "vol", "dpCount=1");
    refusal(&format!("cursor={first}")).assert_error(410, "cursor_expired", "initial=true");
    node.wait_for_metric("master_watchers", 0.0);
}

/// Reads `count` changes, and returns each key's versions.
async fn versions(events: &mut Stream<Event>, count: usize) -> BTreeMap<String, Vec<u64>> {
    let mut all = Vec::new();
    while all.len() < count {
        if let Event::Put { key, version, .. } = events.try_next().await.unwrap().unwrap() {
            all.push((key, version));
        }
    }
    all.into_iter().into_group_map().into_iter().collect()
}

#[test]
fn no_change_is_lost_repeated_or_reordered_through_splits_merges_and_kills() {
    let mut cluster = Cluster::start(4);
    let node = cluster.node(1);
    Volume::create(&node, "vol", "dpCount=1&layout=range");
    let (volume, first) = (cluster.client_of("vol", 1..=4), ids(&node, "vol")[0]);
    let mut live = volume.watch(WatchRequest::default());
    assert_eq!(finish(live.try_next()).unwrap(), Some(Event::Synced));
    let Some(Event::Cursor(start)) = finish(live.try_next()).unwrap() else { panic!("no cursor") };

    let mut all = BTreeMap::<_, Vec<_>>::new();
    let mut write_and_see = || {
        let put = async |key: &str| {
            (key.to_owned(), vec![volume.put(key, "", Default::default()).await.unwrap()])
        };
        let written =
            BTreeMap::from_iter(finish(futures_util::future::join_all(["a", "m", "z"].map(put))));
        assert_eq!(finish(versions(&mut live, 3)), written);
        written.into_iter().for_each(|(key, version)| all.entry(key).or_default().extend(version));
    };
    write_and_see();
    for change in
        [format!("split {first} --at t"), format!("split {first} --at g"), format!("merge {first}")]
    {
        reshape(&node, &change);
        write_and_see();
    }
    for id in 1..=4 {
        cluster.kill([id]);
        write_and_see();
        cluster.restart([id]);
    }
    let mut late = volume.watch(WatchRequest { cursor: Some(start), ..WatchRequest::default() });
    assert_eq!(finish(versions(&mut late, 3 * 8)), all);
}

#[test]
fn a_watch_ends_when_its_node_loses_the_quorum_or_stops() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=1");
    let [mut stopped, mut cut_off] =
        [2, 1].map(|id| volume.through(&cluster.node(id)).watch("", ""));
    assert_eq!([stopped.take(1), cut_off.take(1)], ["synced"; 2]);
    cluster.stop(2);
    stopped.assert_ends("stopping");
    cluster.kill([3]);
    cut_off.assert_ends("");
}

#[test]
fn a_watch_needs_a_grant_and_ends_with_it() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    let volume = Volume::create(&node, "vol", "dpCount=1");
    let user = |words: &str| command(&node.address, &format!("user {words} --json"));
    for withdrawal in ["revoke ann vol", "rotate-keys ann"] {
        user("create ann");
        let bearer = format!("Bearer {}", credential(&user("info ann").parse()));
        volume.send("GET", "watch", &[("Authorization", &bearer)], &[]).assert_error(
            401,
            "unauthorized",
            "",
        );
        user("grant ann vol read").text();
        let mut watch = volume.watch("", &format!("Authorization: {bearer}\r\n"));
        assert_eq!(watch.take(1), "synced");
        user(withdrawal).text();
        node.write("vol", "secret", "");
        watch.assert_ends("withdrawn");
    }
}

#[test]
fn a_watcher_that_does_not_read_holds_up_nobody_and_can_still_catch_up() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=1");
    let [mut slow, mut quick] = ["", "prefix=small"].map(|query| volume.watch(query, ""));
    assert_eq!([slow.take(1), quick.take(1)], ["synced"; 2]);
    // This is more than the sockets and the inbox hold.
    let rounds = (0..12).map(|round| {
        let keys = (0..4).map(|number| format!("large{round}-{number}")).collect_vec();
        volume.fill(keys.iter().map(|key| put(key, vec![0; 256 << 10])).chain([put("small", "")]));
        assert_eq!(quick.take(1), "put small");
        keys.iter().map(|key| format!("put {key}, ")).join("") + "put small"
    });
    let expected = rounds.collect_vec().join(", ");
    assert_eq!(slow.take(12 * 5), expected);
}

#[test]
fn watchers_that_find_no_room_for_a_page_wait_for_it_and_hold_up_no_others() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=1");
    volume.fill([put("large", vec![0; 4 << 20])]);
    volume.fill([put("small", "")]);
    // The node has room for 27 such pages.
    let slow = (0..32).map(|_| volume.watch("initial=true&prefix=large", "")).collect_vec();
    let mut quick = volume.watch("initial=true&prefix=small", "");
    assert_eq!(quick.take(2), "put small, synced");
    volume.fill([put("small/grown", vec![0; 4 << 20])]);
    assert_eq!(quick.take(1), "put small/grown");
    thread::scope(|scope| {
        for mut watch in slow {
            scope.spawn(move || assert_eq!(watch.take(2), "put large, synced"));
        }
    });
}
