//! These tests rotate users' keys, change volumes' owners, and give and take grants.

use raftstore_api::users::{self, WhichKey};
use serde_json::{Value, json};

use super::{SlowWrite, status};
use crate::data::{Volume, put};
use crate::harness::{Client, Cluster, OWNER_KEY, assert_says, command, credential, wait_for};

const KEY: &str = "/v1/volumes/vol/keys/k";

/// Runs a command that prints a user, and gives that user's credential.
fn keys(node: &Client, words: &str) -> String {
    credential(&command(&node.address, &format!("{words} --json")).parse())
}

/// The statuses of a read and of a write.
fn rights(node: &Client, keys: &str) -> [u16; 2] {
    ["GET", "PUT"].map(|method| status(node, keys, method, KEY))
}

fn post(node: &Client, path: &str, body: Value) -> Value {
    node.send("POST", path, &[], body.to_string().as_bytes()).json()
}

fn with_a_key(nodes: u16) -> Cluster {
    let cluster = Cluster::start(nodes);
    cluster.node(1).create_volume("vol", 1);
    cluster.node(1).write("vol", "k", "kept");
    cluster
}

#[test]
fn rotated_keys_are_refused_by_every_node_that_the_command_does_not_name() {
    let mut cluster = with_a_key(3);
    let node = cluster.node(1);
    let (old, user) = wait_for("a rotation that every node confirms", || {
        let old = keys(&node, "user info me");
        let user = command(&node.address, "user rotate-keys me --json").json();
        user["unconfirmed_nodes"].is_null().then_some((old, user))
    });
    for node in cluster.nodes() {
        assert_eq!(rights(&node, &old), [401, 401]);
    }
    let (new, volume) =
        (format!("Bearer {}", keys(&node, "user info me")), Volume::named(&node, "vol"));
    assert_eq!(volume.send("GET", "keys/k", &[("Authorization", &new)], &[]).text(), "kept");
    node.assert_refuses(&format!("/user/akInfo?ak={}", &old[..16]), 40, "access key");
    let ak = user["access_key"].as_str().unwrap().parse().unwrap();
    assert_eq!(node.call(users::GET_BY_KEY, WhichKey { ak }).user_id.as_str(), "me");

    let follower = (2..=3).find(|&id| id != cluster.metadata_leader()).unwrap();
    cluster.kill([follower]);
    let said = command(&node.address, "user rotate-keys me").text();
    assert_says(&said, "have not confirmed the change");
}

#[test]
fn a_read_grant_allows_every_read_and_no_write() {
    let cluster = with_a_key(1);
    let (node, volume) = (cluster.node(1), Volume::named(&cluster.node(1), "vol"));
    volume.lock_for_a_day("held", "ann");
    let bearer = format!("Bearer {}", keys(&node, "user create team-a"));
    let send = |method, rest, body: &Value| {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        volume.send(method, rest, &[("Authorization", &bearer)], body.as_bytes())
    };
    let (get, none) = (json!({ "op": "get", "key": "k" }), Value::Null);
    let reads = [
        ("GET", "keys/k", none.clone()),
        ("HEAD", "keys/k", none.clone()),
        ("GET", "keys", none.clone()),
        ("GET", "locks/held", none.clone()),
        ("POST", "batch", json!({ "ops": [get] })),
    ];
    let writes = [
        ("PUT", "keys/k", json!("new")),
        ("DELETE", "keys/k", none.clone()),
        ("POST", "batch", json!({ "ops": [get, put("k", "new")] })),
        ("POST", "batch", json!({ "atomic": true, "ops": [{ "op": "delete", "key": "k" }] })),
        ("POST", "batch", json!({ "ops": [{ "op": "delete_range", "start": "" }] })),
        ("POST", "locks/held", json!({ "owner": "ann", "ttl_ms": 600_000 })),
        ("DELETE", "locks/held?owner=ann", none.clone()),
        ("POST", "sequences/ids", none.clone()),
    ];
    let assert_all = |requests: &[(&'static str, &'static str, Value)], status: u16| {
        for (method, rest, body) in requests {
            assert_eq!(send(method, rest, body).status, status, "{method} {rest} {body}");
        }
    };
    assert_all(&reads, 401);
    command(&node.address, "user grant team-a vol read").text();
    assert_all(&writes, 401);
    assert_all(&reads, 200);
    send("PUT", "keys/k", &none).assert_error(401, "unauthorized", "may only read");
    assert_eq!((node.read("vol", "k").unwrap().as_str(), volume.next_id("ids")), ("kept", 1));

    command(&node.address, "user grant team-a vol write").text();
    assert_all(&reads, 200);
    assert_all(&writes, 200);
    command(&node.address, "user revoke team-a vol").text();
    assert_all(&reads, 401);
}

#[test]
fn a_grant_ends_with_its_volume_or_its_user() {
    let cluster = with_a_key(1);
    let node = cluster.node(1);
    let run = |words: &str| command(&node.address, words).text();
    let first = keys(&node, "user create guest");
    run("user grant guest vol write");
    node.delete_volume("vol");
    node.create_volume("vol", 1);
    assert_eq!(rights(&node, &first), [401, 401]);

    run("user grant guest vol write");
    assert_says(&run("user list guest"), "vol:write");
    run("user delete guest");
    let second = keys(&node, "user create guest");
    assert_eq!([rights(&node, &first), rights(&node, &second)], [[401, 401]; 2]);
}

#[test]
fn a_volume_changes_owner_and_the_old_owner_keeps_nothing() {
    let cluster = with_a_key(1);
    let node = cluster.node(1);
    let (me, bob) = (keys(&node, "user info me"), keys(&node, "user create bob"));
    command(&node.address, "user grant bob vol read").text();
    let update = |more: &str| format!("/vol/update?name=vol&authKey={OWNER_KEY}&{more}");
    node.assert_refuses(&update("owner=nobody&capacity=5"), 46, "user not exists");
    node.assert_refuses(&update("owner=bob&replicaNum=2"), 26, "the cluster has 1");
    node.assert_refuses("/vol/update?name=vol&authKey=wrong&owner=bob", 34, "authKey");
    let owner_and_capacity = || {
        let volume = node.volume("vol");
        (volume.owner.to_string(), volume.capacity)
    };
    assert_eq!(owner_and_capacity(), ("me".into(), 1));

    node.admin(&update("owner=bob&capacity=5"));
    assert_eq!(owner_and_capacity(), ("bob".into(), 5));
    assert_eq!([rights(&node, &me), rights(&node, &bob)], [[401, 401], [200, 200]]);
    command(&node.address, "volume update vol --owner me").text();
    assert_eq!([rights(&node, &me), rights(&node, &bob)], [[200, 200], [401, 401]]);

    let transfer = |force| {
        let body = json!({ "volume": "vol", "user_src": "bob", "user_dst": "bob", "force": force });
        post(&node, "/user/transferVol", body)
    };
    assert_eq!(transfer(false)["code"], 50);
    assert_eq!(transfer(true)["data"]["policy"]["own_vols"], json!(["vol"]));
}

#[test]
fn a_change_of_access_that_cannot_be_obeyed_is_refused() {
    let cluster = with_a_key(1);
    let node = cluster.node(1);
    let guest = keys(&node, "user create guest");
    let (before, read) = (node.admin("/user/list"), "perm:builtin:ReadOnly");
    let grant = |user, volume, policy: &[&str]| json!({ "user_id": user, "volume": volume, "policy": policy });
    for (route, body, code) in [
        ("updatePolicy", grant("nobody", "vol", &[read]), 46),
        ("updatePolicy", grant("guest", "nothing", &[read]), 7),
        ("updatePolicy", grant("me", "vol", &[read]), 61),
        ("updatePolicy", grant("guest", "vol", &[]), 2),
        ("updatePolicy", grant("guest", "vol", &["perm:builtin:/logs:ReadOnly"]), 2),
        ("updatePolicy", grant("guest", "vol", &[read, "action:oss:PutObject"]), 2),
        (
            "updatePolicy",
            json!({ "user_id": "guest", "volume": "vol", "policy": [read], "subdir": "/logs" }),
            2,
        ),
        ("removePolicy", json!({ "user_id": "me", "volume": "vol" }), 61),
        ("update", json!({ "user_id": "me", "access_key": guest[..16] }), 59),
        ("update", json!({ "user_id": "me", "type": 1 }), 56),
        ("update", json!({ "user_id": "me", "sk": "s".repeat(32) }), 2),
        ("create", json!({ "id": "new", "type": 3, "secret_key": "s".repeat(32) }), 2),
    ] {
        assert_eq!(post(&node, &format!("/user/{route}"), body.clone())["code"], code, "{body}");
    }
    assert_eq!(node.admin("/user/list"), before);
}

#[test]
fn a_write_whose_body_comes_after_a_rotation_is_refused() {
    let cluster = with_a_key(1);
    let node = cluster.node(1);
    let slow = SlowWrite::begin(&node, &keys(&node, "user info me"), KEY);
    command(&node.address, "user rotate-keys me").text();
    assert_eq!(slow.finish(), "HTTP/1.1 401 Unauthorized");
    assert_eq!(node.read("vol", "k").unwrap(), "kept");
}
