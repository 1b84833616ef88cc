//! This test shows which users and grants a restore brings back.

use std::collections::BTreeMap;

use super::scratch;
use crate::harness::{Cluster, assert_says, command};

#[test]
fn a_restore_names_the_users_that_it_brings_back_and_gives_grants_only_to_their_own_users() {
    let (cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    let run = |words: &str| command(&node.address, words).text();
    let grants = |user| node.user(user).policy.authorized_vols;
    node.create_volume("vol", 1);
    for user in ["deleted", "replaced", "rotated"] {
        run(&format!("user create {user}"));
        run(&format!("user grant {user} vol read"));
    }
    run(&format!("backup --out {file}"));
    for words in [
        "volume delete vol",
        "user delete deleted",
        "user delete replaced",
        "user create replaced",
        "user rotate-keys rotated",
    ] {
        run(words);
    }

    let said = run(&format!("restore --from {file} --volume vol"));
    assert!(!said.contains("users brought back"), "{said}");
    assert_says(&said, "volumes that go to users who exist: vol (me)\n");
    assert_says(&said, "another of that id: deleted (read), replaced (read)\n");
    run("volume delete vol");

    let said = run(&format!("restore --from {file}"));
    assert_says(&said, "users brought back, with the keys in the backup: deleted\n");
    assert_says(&said, "grants on volume vol brought back: deleted (read), rotated (read)\n");
    let reads =
        BTreeMap::from([("vol".parse().unwrap(), vec!["perm:builtin:ReadOnly".to_owned()])]);
    assert_eq!(
        ["deleted", "replaced", "rotated"].map(grants),
        [reads.clone(), BTreeMap::new(), reads]
    );
}
