//! These tests create and delete volumes through the admin routes, and pin the replies and refusals.

use std::thread;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::{Cluster, OWNER_KEY, assert_says};

#[test]
fn a_thousand_partitions_have_evenly_spread_leaders_when_creation_answers() {
    // However busy the machine, no partition's first leader is overtaken by a timeout.
    let cluster = Cluster::start_with(3, &["--election-timeout", "4s"]);
    cluster.node(2).create_volume("big", 1000);
    let partitions = cluster.node(2).partitions("big");
    let leaders = partitions.iter().counts_by(|partition| &partition.leader_addr);
    assert_eq!(leaders.into_values().sorted().collect_vec(), [333, 333, 334]);
    assert_eq!(cluster.node(3).volume("big").rw_dp_cnt, 1000);

    cluster.node(1).delete_volume("big");
    for node in cluster.nodes() {
        node.wait_for_metric("raftstore_partitions", 1.0);
    }
}

#[test]
fn racing_creations_make_one_volume_and_a_name_made_again_starts_empty() {
    let cluster = Cluster::start(3);
    let nodes = cluster.nodes();
    let codes = thread::scope(|scope| {
        let create = "/admin/createVol?name=vol&owner=me&capacity=2&description=a+b";
        let racers = nodes
            .iter()
            .map(|node| scope.spawn(|| node.envelope(create)["code"].as_u64().unwrap()))
            .collect_vec();
        racers.into_iter().map(|racer| racer.join().unwrap()).sorted().collect_vec()
    });
    assert_eq!(codes, [0, 14, 14]);
    let volume = nodes[2].admin("/admin/getVol?name=vol");
    let fields =
        ["Name", "Owner", "Description", "Capacity", "DpCnt", "DpReplicaNum", "MaxDataPartitionID"];
    assert_eq!(json!(fields.map(|field| &volume[field])), json!(["vol", "me", "a b", 2, 3, 3, 4]));
    assert_eq!(nodes[1].admin("/vol/list?keywords=o")[0]["TotalSize"], 2_u64 << 30);
    assert_eq!(nodes[1].admin("/vol/list?keywords=x"), json!([]));

    for (maker, user) in nodes.iter().circular_tuple_windows() {
        user.write("vol", "key", "old");
        maker.delete_volume("vol");
        user.key("PUT", "vol", "key", b"late").assert_error(404, "no_volume", "");
        maker.create_volume("vol", 3);
        assert_eq!(user.read("vol", "key"), None);
    }
}

/// The `cubefs` tests pin the keys of the routes that `cfs-cli` calls, which leaves these out.
#[test]
fn cluster_status_safe_to_stop_and_raft_status_keep_their_key_names() {
    #[track_caller]
    fn assert_keys(object: &Value, expected: &str) {
        let keys = object.as_object().unwrap().keys().sorted().collect_vec();
        assert_eq!(keys, expected.split(' ').sorted().collect_vec());
    }
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    cluster.wait_for_health();

    let status = node.admin("/admin/clusterStatus");
    assert_keys(
        &status,
        "Name Healthy Problems FailuresTolerated SurvivesZoneLoss Warnings Leader Frozen Volumes \
         Partitions Moving UnderReplicated WithoutQuorum Nodes",
    );
    assert_keys(
        &status["Nodes"][0],
        "ID Addr Zone State Voter Replicas Moving Running Leaders TotalBytes UsedBytes",
    );
    assert_keys(&node.admin("/dataNode/safeToStop?id=1"), "ID Safe Reasons");
    assert_keys(
        &node.admin("/get/raftStatus"),
        "ID NodeID Leader Term Index Commit Applied Vote Stopped RestoringSnapshot State Replicas",
    );
}

#[test]
fn a_bad_admin_request_gets_cubefs_code_and_its_cause_and_changes_nothing() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    let before = node.admin("/vol/list");

    let create = |given: &str| {
        let name = given.split('=').next().unwrap();
        let others = ["name=new", "owner=me", "capacity=1"].into_iter();
        format!("/admin/createVol?{given}&{}", others.filter(|it| !it.starts_with(name)).join("&"))
    };
    let delete = format!("/vol/delete?name=vol&authKey={OWNER_KEY}");
    for (path, code, cause) in [
        (create("name=a%20b"), 2, "a volume's name is 3 to 63"),
        (create("name=vol"), 14, "duplicate vol"),
        (create("owner=1me"), 2, "parameter owner"),
        (create("capacity=0"), 2, "parameter capacity"),
        (create("dpCount=0"), 2, "from 1 to 100000"),
        (create("dpCount=100001"), 2, "from 1 to 100000"),
        (create("replicaNum=8"), 2, "parameter replicaNum"),
        (create("replicaNum=2"), 26, "the cluster has 1"),
        (create("layout=ring"), 2, "parameter layout"),
        (create("engine=tape"), 2, "parameter engine"),
        (create(&format!("description={}", "d".repeat(1025))), 2, "limit of 1024 bytes"),
        ("/admin/createVol?name=new&owner=&capacity=1".to_owned(), 2, "owner: it is required"),
        ("/admin/getVol?name=new".to_owned(), 7, "vol not exists"),
        ("/client/partitions?name=new".to_owned(), 7, "vol not exists"),
        ("/vol/delete?name=vol&authKey=wrong".to_owned(), 34, "authKey"),
        (format!("{delete}&delete=false"), 2, "cannot be undone"),
    ] {
        let reply = node.get(&path);
        let envelope = reply.json();
        assert_eq!(
            (reply.status, &envelope["code"], &envelope["data"]),
            (200, &json!(code), &json!(null)),
            "{path}"
        );
        assert_says(envelope["msg"].as_str().unwrap(), cause);
    }
    for (header, cause) in [
        (("Sec-Fetch-Site", "cross-site"), "cross-site"),
        (("Sec-Fetch-Site", "same-site"), "cross-site"),
        (("Origin", "http://site.invalid"), "cross-site"),
        (("Origin", "null"), "cross-site"),
        (("Host", "site.invalid"), "Host"),
    ] {
        node.send("GET", &delete, &[header], &[]).assert_error(400, "bad_request", cause);
    }
    let own_page = [
        ("Host", "localhost:1"),
        ("Origin", "http://localhost:1"),
        ("Sec-Fetch-Site", "same-origin"),
    ];
    assert_eq!(node.send("GET", "/vol/list", &own_page, &[]).json()["data"], before);
}
