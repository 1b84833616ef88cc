//! What a release stored opens, whole, in every later one.
//!
//! Each archive in `fixtures/` holds the data folders of three killed nodes, and a backup, as one
//! release left them after [`fill`]. Never rewrite one, or loosen [`check`].

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use raftstore_api::users::{self, NewUser};
use raftstore_api::{NoParameters, rate_limits};

use crate::data::{Volume, put};
use crate::harness::{Client, Cluster, assert_says, command, new_user, offline, wait_until};
use crate::reshaping::{ids, reshape};

const FLAGS: [&str; 2] = ["--compact-after", "100000"];
const VOLUMES: [(&str, &str); 2] =
    [("hashed", "dpCount=2"), ("ranged", "layout=range&splitKeys=k5&engine=memory")];
const KEYS: usize = 60;
const CREDENTIAL: &str = "0123456789abcdef:0123456789abcdef0123456789abcdef";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// The values range from empty to more than a chunk of the store.
fn value(key: usize) -> String {
    format!("{key}é").repeat(key * key * 2)
}

fn fill(node: &Client) {
    let (access, secret) = CREDENTIAL.split_once(':').unwrap();
    let (ak, sk) = (Some(access.into()), Some(secret.into()));
    node.call(users::CREATE, NewUser { ak, sk, ..new_user("me") });
    for (name, settings) in VOLUMES {
        let volume = Volume::create(node, name, settings);
        (0..KEYS).for_each(|key| volume.fill([put(&format!("k{key}"), value(key))]));
        node.write(name, "deleted", "");
        node.key("DELETE", name, "deleted", &[]);
        volume.lock_for_a_day("lock", "ann");
        let request = [("Idempotency-Key", "once")];
        assert_eq!(volume.send("POST", "sequences/ids?count=7", &request, &[]).status, 200);
    }
    node.create_volume("gone", 1);
    node.delete_volume("gone");
    node.limit_rate("admingetcluster", 100, 2);
    command(&node.address, "partition transfer 2 --to 3").text();
}

/// Checks the part of what [`fill`] wrote that a backup holds too.
fn check(node: &Client) {
    for (name, _) in VOLUMES {
        let volume = Volume::named(node, name);
        assert_eq!(volume.items("values=false").len(), KEYS);
        (0..KEYS).for_each(|key| assert!(node.read(name, &format!("k{key}")) == Some(value(key))));
        assert!(volume.next_id("ids") > 7);
        let bearer = format!("Bearer {CREDENTIAL}");
        assert_eq!(volume.send("GET", "keys/k1", &[("Authorization", &bearer)], &[]).status, 200);
    }
    node.assert_refuses("/admin/getVol?name=gone", 7, "");
}

/// Adds what format version 1 could not hold: a volume that has split, with an expiry, a history and a grant.
fn fill_version_2(node: &Client) {
    Volume::create(node, "grown", "dpCount=1&layout=range");
    node.write("grown", "a", "first");
    command(&node.address, "kv watch grown --initial --limit 1").text();
    node.write("grown", "z?ttl_ms=86400000", "expiring");
    reshape(node, &format!("split {} --at m", ids(node, "grown")[0]));
    node.call(users::CREATE, new_user("reader"));
    command(&node.address, "user grant reader grown read").text();
}

fn check_version_2(node: &Client) {
    assert_eq!((ids(node, "grown").len(), node.read("grown", "a").unwrap()), (2, "first".into()));
    let expiring = node.key("GET", "grown", "z", &[]);
    assert!(expiring.text() == "expiring" && expiring.headers.contains_key("expires-in-ms"));
    assert_says(&command(&node.address, "user info reader").text(), "grown:read");
}

fn tar(folder: &Path, arguments: &[&str], archive: &Path) {
    let (flags, names) = arguments.split_first().unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", flags]).arg(archive).args(names).current_dir(folder);
    assert!(tar.status().unwrap().success());
}

fn assert_opens(archive: &Path) {
    let check = |node: &Client| {
        check(node);
        if !archive.ends_with("0.1.0.tar.gz") {
            check_version_2(node);
        }
    };
    let mut cluster = Cluster::unstarted(3, &FLAGS);
    let folder = cluster.data_folder(1).parent().unwrap().to_owned();
    tar(&folder, &["-xzf"], archive);
    (1..=3).for_each(|node| _ = offline(&cluster.data_folder(node), "wal verify").text());
    cluster.restart(1..=3);
    cluster.nodes().iter().for_each(check);
    let limits = cluster.node(1).call(rate_limits::LIST, NoParameters {});
    assert!(limits.values().any(|limit| limit.api_name == "admingetcluster"));
    cluster.wait_for_health();
    for node in cluster.nodes() {
        let rebuilt = node.metric("master_replicas_rebuilt_total");
        let set_aside = node.metric("master_set_aside_total");
        assert_eq!([rebuilt, set_aside], [Some(0.0); 2], "a rebuild hides what did not open");
    }
    for (name, _) in VOLUMES {
        let (volume, request) =
            (Volume::named(&cluster.node(2), name), [("Idempotency-Key", "once")]);
        let repeat = volume.send("POST", "sequences/ids?count=7", &request, &[]);
        assert_eq!(repeat.json()["first"], 1, "a repeat across the upgrade gets its first answer");
    }

    // In a folder of version 1, one partition may have to wait until its receipts have expired.
    let split = |id| command(&cluster.address(1), &format!("partition split {id}"));
    let ids = cluster.node(1).partitions("ranged").into_iter().map(|it| it.id);
    let refusals = ids.map(split).filter(|it| it.code != Some(0)).collect::<Vec<_>>();
    assert!(
        refusals.iter().all(|it| it.stderr.contains("before the upgrade")),
        "{}",
        refusals[0].stderr
    );
    let (volume, request) =
        (Volume::named(&cluster.node(2), "ranged"), [("Idempotency-Key", "once")]);
    assert_eq!(volume.send("POST", "sequences/ids?count=7", &request, &[]).json()["first"], 1);
    check(&cluster.node(3));

    let fresh = Cluster::start(1);
    command(&fresh.address(1), &format!("restore --from {}", folder.join("backup").display()))
        .text();
    check(&fresh.node(1));
}

#[test]
fn the_folders_and_the_backup_of_every_release_open() {
    let archives: Vec<_> = fs::read_dir(fixtures()).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!archives.is_empty());
    archives.iter().for_each(|archive| assert_opens(archive));
}

/// With `FIXTURE` set to a release's version, the archive is kept as that release's.
#[test]
fn the_folders_and_the_backup_of_this_code_open() {
    let mut cluster = Cluster::start_with(3, &FLAGS);
    let folder = cluster.data_folder(1).parent().unwrap().to_owned();
    fill(&cluster.node(1));
    fill_version_2(&cluster.node(1));
    command(&cluster.address(1), &format!("backup --out {}", folder.join("backup").display()))
        .text();
    for (node, part) in itertools::iproduct!(1..=3, ["raft/snapshots", "raft/wal/segments"]) {
        let part = cluster.data_folder(node).join(part);
        wait_until("every kind of file", || fs::read_dir(&part).unwrap().count() > 0);
    }
    cluster.kill(1..=3);

    let kept = env::var("FIXTURE").map(|version| fixtures().join(format!("{version}.tar.gz")));
    let archive = kept.unwrap_or_else(|_| folder.join("fixture.tar.gz"));
    assert!(!archive.exists(), "{} has been released", archive.display());
    tar(&folder, &["-czf", "1", "2", "3", "backup"], &archive);
    assert_opens(&archive);
}
