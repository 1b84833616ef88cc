//! This test sends a backup through standard output and input.

use std::fs;
use std::process::Output;

use tempfile::TempDir;

use crate::harness::{Cluster, assert_says, shell};

#[test]
fn a_dash_stands_for_standard_output_or_input_and_input_is_checked_whole_first() {
    let (cluster, folder) = (Cluster::start(1), TempDir::new().unwrap());
    let node = cluster.node(1);
    let run = |line: &str| {
        let mut shell = shell("sh", line);
        shell.current_dir(&folder);
        let Output { status, stdout, stderr } =
            shell.env("MASTER_ADDR", &node.address).env("TMPDIR", folder.path()).output().unwrap();
        (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
    };
    let assert_ends = |line: &str, code: i32, text: &str| {
        let (ended, said) = run(line);
        assert_eq!(ended, code, "{line}: {said}");
        assert_says(&said, text);
    };
    node.create_volume("vol", 3);
    node.write("vol", "key", "value");
    assert_ends("master backup --out - | cat > piped", 0, "wrote standard output");
    assert_ends("master backup --out - > /dev/full", 1, "cannot write the backup");
    node.delete_volume("vol");

    assert_ends("head -c -1 piped | master restore --from -", 1, "cut short");
    node.assert_refuses("/admin/getVol?name=vol", 7, "");
    assert_ends("cat piped | master restore --check --from /dev/stdin", 0, "1 keys");
    assert_ends("cat piped | master restore --from -", 0, "1 volumes, 1 keys");
    assert_eq!(node.read("vol", "key").unwrap(), "value");
    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect();
    assert_eq!(files, ["piped"]);
}
