//! These tests replace secrets, tokens and certificates while the nodes run.

use std::os::unix::fs::symlink;
use std::process::Command;

use super::*;
use crate::harness::Client;

/// A secret as Kubernetes mounts it. The file is a link through `..data`, which is swapped.
struct Mount(TempDir);

impl Mount {
    fn new(text: &str) -> Self {
        let mount = Self(TempDir::new().unwrap());
        mount.update(text);
        symlink("..data/secret", mount.file()).unwrap();
        mount
    }

    fn file(&self) -> String {
        self.0.path().join("secret").to_str().unwrap().to_owned()
    }

    fn update(&self, text: &str) {
        let version = TempDir::new_in(&self.0).unwrap().keep();
        fs::write(version.join("secret"), text).unwrap();
        let draft = self.0.path().join("..data_tmp");
        symlink(version, &draft).unwrap();
        fs::rename(draft, self.0.path().join("..data")).unwrap();
    }
}

/// Makes a change, and waits until each of `nodes` has logged that it uses it.
fn reload(cluster: &Cluster, nodes: &[u16], change: impl FnOnce()) {
    let count = |id| cluster.log(id).matches("and is in use").count();
    let before = nodes.iter().map(|&id| (id, count(id))).collect_vec();
    change();
    wait_until("the change to be used", || before.iter().all(|&(id, seen)| count(id) > seen));
}

fn wait_for_gauge(node: &Client, name: &str, file: &str, value: f64) {
    node.wait_for_metric(&format!("{name}{{file={file:?}}}"), value);
}

const BROKEN: &str = "master_credential_file_broken";
const EXPIRY: &str = "master_certificate_expiry_timestamp_seconds";

#[test]
fn a_secret_is_rotated_with_no_restart_and_a_node_that_keeps_the_old_one_is_shut_out() {
    let (mounts, mut cluster) = ([OLD; 3].map(Mount::new), Cluster::unstarted(3, &[]));
    for (id, mount) in (1..).zip(&mounts) {
        cluster.set_flags(&["--secret-file", &mount.file()]);
        cluster.launch(id);
    }
    wait_until("the cluster", || cluster.nodes().iter().all(Client::is_ready));
    cluster.node(1).create_volume("vol", 3);
    for round in [format!("{OLD}\n{NEW}"), format!("{NEW}\n{OLD}"), NEW.to_owned()] {
        reload(&cluster, &[1, 2], || mounts[..2].iter().for_each(|it| it.update(&round)));
        cluster.node(1).write("vol", "key", round);
    }
    cluster.wait_for_log(3, "secret or certificate");

    mounts[2].update(NEW);
    cluster.kill([2]);
    assert_eq!(cluster.node(3).read("vol", "key").unwrap(), NEW);
    // Joining takes the new secret too.
    cluster.restart([4]);
}

#[test]
fn a_new_token_opens_the_routes_and_a_withdrawn_one_does_not_with_no_restart() {
    let [old, new] = ["the-token-that-has-leaked", "the-token-that-replaces-it"];
    let mount = Mount::new(old);
    let cluster = Cluster::start_with(1, &["--token-file", &mount.file()]);
    let node = cluster.node(1);
    let status = |token| node.get(&format!("/vol/list?clientIDKey={token}")).status;
    assert_eq!([old, new].map(status), [200, 401]);
    mount.update(new);
    wait_until("the new token", || status(new) == 200);
    assert_eq!(status(old), 401);

    mount.update("");
    cluster.wait_for_log(1, "it holds no token");
    assert_eq!([old, new, ""].map(status), [401, 200, 401]);
}

#[test]
fn an_empty_or_missing_file_keeps_the_old_secret_and_is_reported_until_it_is_mended() {
    let files = Files::new();
    let (secret, old) = (files.save("secret", OLD), files.save("old", OLD));
    let mut cluster = Cluster::start_with(1, &["--secret-file", &secret]);
    let node = cluster.node(1);
    wait_for_gauge(&node, BROKEN, "secret-file", 0.0);
    fs::write(&secret, "").unwrap();
    wait_for_gauge(&node, BROKEN, "secret-file", 1.0);
    cluster.set_flags(&["--secret-file", &old]);
    cluster.restart([2]);

    fs::remove_file(&secret).unwrap();
    for cause in ["it holds no secret", "No such file"] {
        cluster.wait_for_log(1, cause);
    }
    files.save("secret", OLD);
    wait_for_gauge(&node, BROKEN, "secret-file", 0.0);
}

#[test]
fn a_secret_from_a_pipe_is_read_once_and_never_counts_as_broken() {
    let files = Files::new();
    let token = files.save("token", "the-clusters-own-token");
    let mut cluster = Cluster::unstarted(1, &["--token-file", &token, "--public-reads"]);
    let script = r#"exec "$0" "$@" --secret-file <(echo 0123456789abcdef)"#;
    cluster.run_under(1, &["bash", "-c", script]);
    cluster.restart([1]);
    fs::write(&token, "").unwrap();
    wait_for_gauge(&cluster.node(1), BROKEN, "token-file", 1.0);
    wait_for_gauge(&cluster.node(1), BROKEN, "secret-file", 0.0);
}

/// Issues a certificate that expires when `year` begins, and returns that instant with it.
fn issue_until(files: &Files, name: &str, year: i32) -> ([String; 3], f64) {
    let end = rcgen::date_time_ymd(year, 1, 1);
    (files.issue(name, |own| own.not_after = end), end.unix_timestamp() as f64)
}

#[test]
fn a_peer_certificate_and_then_its_key_are_replaced_and_new_links_use_them() {
    let files = Files::new();
    let [(old, old_end), (new, new_end)] =
        [("old", 2100), ("new", 2101)].map(|(name, year)| issue_until(&files, name, year));
    let mut cluster = Cluster::start_with(2, &peer_flags(&old));
    let node = cluster.node(1);
    wait_for_gauge(&node, EXPIRY, "peer-cert", old_end);

    fs::copy(&new[1], &old[1]).unwrap();
    wait_for_gauge(&node, BROKEN, "peer-cert", 1.0);
    // The certificate that waits for its key does not hold the authorities back.
    let both = [&old[0], &new[0]].map(|file| fs::read_to_string(file).unwrap()).concat();
    reload(&cluster, &[1, 2], || fs::write(&old[0], both).unwrap());
    wait_for_gauge(&node, EXPIRY, "peer-cert", old_end);
    fs::copy(&new[2], &old[2]).unwrap();
    wait_for_gauge(&node, EXPIRY, "peer-cert", new_end);
    wait_for_gauge(&node, BROKEN, "peer-cert", 0.0);

    cluster.kill([2]);
    cluster.set_flags(&peer_flags(&new));
    cluster.restart([2]);
}

#[test]
fn an_https_key_and_then_its_certificate_are_replaced_but_not_by_an_expired_one() {
    let files = Files::new();
    let [(old, _), (expired, _), (new, new_end)] = [("old", 2100), ("gone", 2001), ("new", 2101)]
        .map(|(name, year)| issue_until(&files, name, year));
    let mut cluster = Cluster::unstarted(1, &["--tls-cert", &old[1], "--tls-key", &old[2]]);
    cluster.spawn(1);
    let url = format!("https://{}/metrics", cluster.address(1));
    let wait_for_line = |authority: &str, line: &str| {
        wait_until(line, || {
            let mut curl = Command::new("curl");
            let metrics = curl.args(["-s", "--noproxy", "*", "--cacert", authority, &url]).output();
            String::from_utf8_lossy(&metrics.unwrap().stdout).lines().contains(&line)
        })
    };
    wait_for_line(&old[0], &format!("{BROKEN}{{file=\"tls-key\"}} 0"));

    fs::copy(&expired[1], &old[1]).and_then(|_| fs::copy(&expired[2], &old[2])).unwrap();
    wait_for_line(&old[0], &format!("{BROKEN}{{file=\"tls-key\"}} 1"));
    fs::copy(&new[2], &old[2]).unwrap();
    cluster.wait_for_log(1, "does not suit");
    fs::copy(&new[1], &old[1]).unwrap();
    wait_for_line(&new[0], &format!("{EXPIRY}{{file=\"tls-cert\"}} {new_end}"));
}
