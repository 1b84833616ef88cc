//! These tests link nodes whose clocks are decades off.

use std::process::Command;

use super::*;

/// Gives the node a wall clock that runs on from `date`.
fn set_clock(cluster: &mut Cluster, id: u16, date: &str) {
    // `faketime` itself would stay between the test and the node, so only its library is used.
    let found = Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"]).output();
    let library = String::from_utf8(found.expect("faketime is installed").stdout).unwrap();
    let (preload, clock) = (format!("LD_PRELOAD={}", library.trim()), format!("FAKETIME=@{date}"));
    cluster.run_under(id, &["env", "TZ=UTC", "DONT_FAKE_MONOTONIC=1", &preload, &clock]);
}

#[test]
#[ignore = "it needs faketime"]
fn nodes_that_share_a_secret_serve_with_clocks_in_1970_and_2200() {
    let files = Files::new();
    let mut cluster = Cluster::unstarted(3, &["--secret-file", &files.save("secret", OLD)]);
    set_clock(&mut cluster, 1, "1970-01-01 00:00:01");
    set_clock(&mut cluster, 2, "2200-01-01 00:00:00");
    cluster.restart(1..=3);
    cluster.node(1).create_volume("vol", 3);
    cluster.kill([3]);
    for (id, year) in [(1, "1970-"), (2, "2200-")] {
        cluster.node(id).write("vol", "key", year);
        assert_eq!(cluster.node(3 - id).read("vol", "key").unwrap(), year);
        assert_says(&cluster.log(id), year);
    }
}

#[test]
#[ignore = "it needs faketime"]
fn a_node_whose_clock_is_outside_its_certificates_dates_names_the_clock() {
    let files = Files::new();
    let issued = files.issue("ours", |own| own.not_after = rcgen::date_time_ymd(2150, 1, 1));
    let mut cluster = Cluster::unstarted(1, &peer_flags(&issued));
    for year in [1970, 2200] {
        set_clock(&mut cluster, 1, &format!("{year}-01-01 00:00:01"));
        assert_says(&cluster.refusal(1), &format!("this machine's clock says {year}-01-01"));
    }
}

#[test]
#[ignore = "it needs faketime"]
fn a_peer_whose_certificate_is_out_of_date_by_this_nodes_clock_is_refused_for_that() {
    let files = Files::new();
    let (secret, issued) = (files.save("secret", OLD), files.issue("ours", |_| {}));
    let trusting = ["--secret-file", &secret, "--peer-ca", &issued[0]];
    let mut cluster = Cluster::unstarted(2, &trusting);
    set_clock(&mut cluster, 1, "1970-01-01 00:00:01");
    cluster.launch(1);
    cluster.set_flags(&[&trusting[..2], &peer_flags(&issued)].concat());
    cluster.launch(2);
    for id in [1, 2] {
        cluster.node(id).wait_for_reason("set the clock");
    }
}
