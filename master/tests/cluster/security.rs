//! These tests secure nodes with secrets, certificates and HTTPS, and rotate those.

mod clocks;
mod reloading;
mod strangers;

use std::fs;

use itertools::Itertools;
use raftstore_api::cluster::NodeState::Up;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use tempfile::TempDir;

use crate::harness::{
    Cluster, Load, Ports, Process, assert_says, block_on, command, ids, states, wait_until,
};

const OLD: &str = "the secret that it began with";
const NEW: &str = "the secret that replaces it";

/// A folder of files that are saved as some editors do, with a byte order mark and CRLF.
struct Files(TempDir);

impl Files {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn save(&self, name: &str, text: &str) -> String {
        let path = self.0.path().join(name);
        fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// Makes a certificate as `openssl req -x509` does, in the form that `issue` returns.
    fn self_sign(&self, name: &str) -> [String; 3] {
        let mut own = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        let certificate = self.save(name, &own.self_signed(&key).unwrap().pem());
        [certificate.clone(), certificate, self.save(&format!("{name}.key"), &key.serialize_pem())]
    }

    /// Makes an authority, and has it sign a certificate for 127.0.0.1. Returns the paths of the
    /// authority's certificate, the signed certificate and its key.
    fn issue(&self, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> [String; 3] {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, name);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (mut own, key) = (
            CertificateParams::new(["127.0.0.1".to_owned()]).unwrap(),
            KeyPair::generate().unwrap(),
        );
        adjust(&mut own);
        let certificate = own.signed_by(&key, &authority).unwrap();
        [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())]
            .map(|(part, pem)| self.save(&format!("{name}.{part}"), &pem))
    }
}

fn peer_flags([authority, certificate, key]: &[String; 3]) -> [&str; 6] {
    ["--peer-ca", authority, "--peer-cert", certificate, "--peer-key", key]
}

#[test]
fn a_secret_is_rotated_and_then_given_up_for_certificates_with_no_downtime() {
    let files = Files::new();
    let [old, both, swapped] = [
        ("old", OLD.to_owned()),
        ("both", format!("{OLD}\n{NEW}\n")),
        ("swapped", format!("{NEW}\n{OLD}\n")),
    ]
    .map(|(name, text)| files.save(name, &text));
    let (new, issued) = (files.save("new", NEW), files.issue("ours", |_| {}));
    let certified = peer_flags(&issued);
    let mut cluster = Cluster::start_with(3, &["--secret-file", &old]);
    cluster.node(1).create_volume("vol", 3);
    let load = Load::start(cluster.nodes());
    for round in [
        &["--secret-file", &both][..],
        &["--secret-file", &swapped],
        &["--secret-file", &new, "--peer-ca", &issued[0]],
        &[&["--secret-file", &new][..], &certified].concat(),
        &certified,
    ] {
        cluster.set_flags(round);
        for id in 1..=3 {
            // The other two are the quorum, and the first to be restarted has the newer keys.
            cluster.stop(id);
            cluster.node(id % 3 + 1).write("vol", "meanwhile", "v");
            cluster.restart([id]);
        }
    }
    load.finish().check(&cluster.nodes());

    let foreign = files.issue("theirs", |_| {});
    for flags in [&["--secret-file", &new][..], &peer_flags(&foreign)] {
        cluster.stop(3);
        cluster.set_flags(flags);
        cluster.launch(3);
        cluster.node(3).wait_for_reason("secret or certificate");
    }
    cluster.wait_for_log(1, "secret or certificate");
}

#[test]
fn a_node_with_the_wrong_secret_or_token_cannot_join_and_both_sides_say_why() {
    let files = Files::new();
    let [secret, token, wrong] = [OLD, "the-clusters-own-token", "something-else-entirely"]
        .map(|text| files.save(text, text));
    let mut cluster = Cluster::start_with(
        1,
        &["--secret-file", &secret, "--token-file", &token, "--public-reads"],
    );
    for (id, secret, token, cause) in
        [(2, &wrong, &token, "each other's secret"), (3, &secret, &wrong, "each other's token")]
    {
        cluster.set_flags(&["--secret-file", secret, "--token-file", token]);
        cluster.launch(id);
        cluster.node(id).wait_for_reason(cause);
        cluster.wait_for_log(1, cause);
        cluster.stop(id);
    }
    assert_eq!(ids(&cluster.node(1).status()), [1]);
    let log = cluster.log(1);
    assert!(!log.contains("own-token") && !log.contains(OLD), "{log}");
}

#[test]
fn a_join_request_that_is_sent_again_does_not_bring_back_an_incarnation_that_has_ended() {
    let mut cluster = Cluster::unstarted(3, &[]);
    cluster.launch(4);
    // With this file a node sends the very same join request.
    let file = cluster.data_folder(4).join("node");
    let joining = fs::read(&file).unwrap();
    cluster.kill([4]);
    cluster.restart(1..=3);
    // In the second round, the request is that of the incarnation before last.
    for is_replaced in [true, false] {
        cluster.restart([4]);
        cluster.wait_for_status("all four to be up", |status| states(status) == [Up; 4]);
        cluster.kill([4]);
        if is_replaced {
            cluster.node(1).replace_node(4)
        } else {
            cluster.node(1).remove_node(4)
        }
        cluster.wait_for_status("it to be gone", |status| is_replaced || ids(status) == [1, 2, 3]);
        cluster.wipe(4);
        fs::create_dir(cluster.data_folder(4)).and_then(|()| fs::write(&file, &joining)).unwrap();
        cluster.launch(4);
        cluster.node(4).wait_for_reason("removed or replaced: empty it");
        cluster.kill([4]);
        cluster.wipe(4);
    }
}

#[test]
fn a_cluster_is_founded_and_driven_over_https_and_only_by_a_client_that_trusts_it() {
    let (files, ports) = (Files::new(), Ports::reserve());
    let ([authority, certificate, key], token) =
        (files.issue("web", |_| {}), files.save("token", "the-clusters-own-token"));
    let peers = (1..=2).map(|id| format!("{id}:{}", ports.address(id))).join(",");
    let _nodes = [1, 2].map(|id| {
        let (number, address, folder) =
            (id.to_string(), ports.address(id), files.0.path().join(id.to_string()));
        let own = [
            "serve",
            "--stop-with-stdin",
            "--id",
            &number,
            "--listen",
            &address,
            "--data-dir",
            folder.to_str().unwrap(),
        ];
        Process::start(own.iter().chain(&[
            "--peers",
            &peers,
            "--token-file",
            &token,
            "--tls-cert",
            &certificate,
            "--tls-key",
            &key,
        ]))
    });
    let trusting = |id, words: &str| {
        command(&ports.address(id), &format!("{words} --token-file {token} --tls-ca {authority}"))
    };
    wait_until("the cluster", || trusting(1, "volume list").code == Some(0));
    trusting(1, "volume create vol").text();
    trusting(1, "kv put vol key value").text();
    assert_says(&trusting(2, "kv get vol key").text(), "value");

    let https = Some(raftstore_client::Trust::Anyone);
    let options = raftstore_client::Options { https, http2: true, ..Default::default() };
    let (client, node) = (raftstore_client::Client::new([], options).unwrap(), ports.address(1));
    let probe = axum::http::Request::get("/healthz").body(Default::default()).unwrap();
    let reply = block_on(client.exchange(&node.parse().unwrap(), probe)).unwrap();
    assert_eq!((reply.version(), reply.status().as_u16()), (axum::http::Version::HTTP_2, 200));

    let delete = format!("kv delete vol key --token-file {token}");
    command(&format!("https://{}", ports.address(1)), &delete).assert_fails(1, "certificate");
    assert_ne!(command(&ports.address(1), &delete).code, Some(0));
    assert_says(&trusting(2, "kv get vol key").text(), "value");
}

#[test]
fn https_is_turned_on_one_node_at_a_time_each_once_it_is_safe_to_stop() {
    let (files, mut cluster) = (Files::new(), Cluster::start(3));
    let [authority, certificate, key] = files.issue("web", |_| {});
    cluster.node(1).create_volume("vol", 3);
    cluster.node(1).write("vol", "key", "kept");
    cluster.set_flags(&["--tls-cert", &certificate, "--tls-key", &key]);
    for id in 1..=3 {
        command(&cluster.address(id), &format!("node safe-to-stop {id} --wait")).text();
        cluster.stop(id);
        cluster.spawn(id);
        // The restarted node must ask the nodes that still serve HTTP, just as they must ask it.
        let next = id % 3 + 1;
        let words = format!("node safe-to-stop {next} --wait --tls-ca {authority}");
        command(&cluster.address(id), &words).text();
    }
    let read = command(&cluster.address(1), &format!("kv get vol key --tls-ca {authority}"));
    assert_says(&read.text(), "kept");
}

#[test]
fn a_self_signed_certificate_links_nodes_and_for_https_its_flaw_is_named() {
    let files = Files::new();
    let own = files.self_sign("own");
    let mut cluster = Cluster::start_with(2, &peer_flags(&own));
    cluster.node(2).create_volume("vol", 1);

    cluster.set_flags(&["--tls-cert", &own[1], "--tls-key", &own[2]]);
    cluster.kill([1, 2]);
    cluster.spawn(1);
    cluster.wait_for_log(1, "listening");
    assert_says(&cluster.log(1), "basicConstraints=critical,CA:FALSE");
    command(&cluster.address(1), &format!("volume list --tls-ca {}", own[0]))
        .assert_fails(1, "basicConstraints=critical,CA:FALSE");
}

#[test]
fn a_certificate_that_cannot_work_is_refused_at_the_start_with_the_cause() {
    let (files, ports) = (Files::new(), Ports::reserve());
    let ([authority, certificate, key], [other_authority, _, other_key]) =
        (files.issue("a", |_| {}), files.issue("b", |_| {}));
    let expired = files.issue("c", |own| own.not_after = rcgen::date_time_ymd(2001, 1, 1));
    let for_servers =
        files.issue("d", |own| own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]);
    let (address, folder) = (ports.address(1), files.0.path().join("data"));
    for (flags, cause) in [
        (&peer_flags(&expired)[..], "expired"),
        (&peer_flags(&for_servers), "client authentication"),
        (
            &["--peer-ca", &other_authority, "--peer-cert", &certificate, "--peer-key", &key],
            "do not accept the node's certificate",
        ),
        (
            &["--peer-ca", &authority, "--peer-cert", &certificate, "--peer-key", &other_key],
            "key does not suit",
        ),
        (
            &["--peer-ca", &key, "--peer-cert", &certificate, "--peer-key", &key],
            "authority's certificate is not in PEM",
        ),
        (&["--peer-ca", &authority], "neither a certificate nor a secret"),
        (&["--peer-cert", &certificate, "--peer-key", &key], "needs --peer-ca"),
        (&["--tls-cert", &certificate], "go together"),
        (
            &["--tls-cert", &certificate, "--tls-key", &other_key],
            "cannot use --tls-cert and --tls-key",
        ),
    ] {
        let own =
            ["serve", "--id", "1", "--listen", &address, "--data-dir", folder.to_str().unwrap()];
        Process::start(own.iter().chain(flags)).assert_exits(1, cause);
    }
    assert!(!folder.exists());
}
