//! These tests run the `master kv` commands.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use itertools::Itertools;
use serde_json::json;

use super::{Volume, column, put};
use crate::harness::{Cluster, Process, command, wait_until};

#[test]
fn keys_are_put_got_scanned_and_deleted_from_the_command_line() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    let volume = Volume::create(&node, "vol", "");
    let kv = |words: &str| command(&node.address, &format!("kv {words}"));

    assert_eq!(kv("scan vol --json").json(), json!([]));
    let version = kv("put vol a/é+%41? first --if-absent").text();
    assert_eq!(node.read("vol", "a/%C3%A9+%2541%3F").unwrap(), "first");
    kv("put vol a/é+%41? other --if-absent").assert_fails(1, "exists at version");
    let swapped =
        kv(&format!("put vol a/é+%41? second --json --if-version {}", version.trim())).json();
    assert_eq!(kv("get vol a/é+%41?").text(), "second");
    let expected = json!({ "key": "a/é+%41?", "value": "c2Vjb25k", "version": swapped["version"] });
    assert_eq!(kv("get vol a/é+%41? --stale --json").json(), expected);
    kv("delete vol a/é+%41? --if-version 0").assert_fails(1, "exists at version");
    assert_eq!(kv("delete vol a/é+%41?").text(), "deleted a/é+%41?\n");
    kv("get vol a/é+%41?").assert_fails(1, "no such key");
    kv("get nothing key").assert_fails(1, "no volume");
    kv("get a/b key").assert_fails(2, "a volume's name is");

    let mut piped = Command::new(env!("CARGO_BIN_EXE_master"));
    piped.args(["kv", "put", "vol", "piped", "--addr", &node.address]);
    let mut piped = piped.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    piped.stdin.take().unwrap().write_all(b"\x1b[2J\xff\n").unwrap();
    assert!(piped.wait().unwrap().success());
    assert_eq!(kv("scan vol").text(), "piped\t\\u{1b}[2J\\xff\\n\n");

    let keys = (1000..3500).map(|number| format!("k{number}")).collect_vec();
    volume.fill(keys.iter().map(|key| put(key, "")));
    assert_eq!(column(&kv("scan vol --prefix k --json").json(), "key"), json!(keys));
    assert_eq!(kv("scan vol --limit 1001 --keys-only").text(), keys[..1001].join("\n") + "\n");
    assert_eq!(kv("scan vol --start k2 --end k2002 --reverse").text(), "k2001\t\nk2000\t\n");
}

#[test]
fn keys_are_exported_deleted_by_prefix_imported_and_watched_from_the_command_line() {
    let cluster = Cluster::start(1);
    let (node, file) = (cluster.node(1), cluster.data_folder(1).with_file_name("keys.jsonl"));
    let volume = Volume::create(&node, "vol", "");
    let kv = |words: &str| command(&node.address, &format!("kv {words}"));
    volume.fill((0..2500).map(|number| put(&format!("k\n{number}"), [number as u8, 0xff])));
    kv("put vol kept v --ttl 1h").text();
    kv("put vol l v").text();
    let contents = || {
        volume
            .items("")
            .into_iter()
            .map(|it| (it.key, it.value.unwrap().0, it.ttl_ms.is_some()))
            .collect_vec()
    };
    let (before, lines) = (contents(), kv("export vol --prefix k").text());
    assert_eq!(kv("delete vol --prefix k").text(), "deleted 2501 keys\n");

    let import = |text: &str| {
        fs::write(&file, text).unwrap();
        kv(&format!("import vol {}", file.display()))
    };
    import(&format!("{lines}{{\"key\": 5}}")).assert_fails(1, "line 2502");
    assert_eq!(contents().len(), 1);
    assert_eq!(import(&lines).text(), "imported 2501 keys into vol\n");
    assert!(contents() == before);

    let mut watch = Process::start(
        format!("kv watch vol --start l --initial --limit 2 --addr {}", node.address).split(' '),
    );
    wait_until("the watch to begin", || watch.output().contains("synced"));
    kv("delete vol l").text();
    assert_eq!(
        (watch.exit_code(), watch.output()),
        (Some(0), "put\tl\tv\nsynced\ndelete\tl\n".into())
    );
}
