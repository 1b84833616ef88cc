//! Runs the manual's programs for the client. Each file here is one of its Rust blocks, word for word.

#![allow(unreachable_pub, reason = "the files read as they would in a user's crate")]

mod configuration;
mod discovery;
mod election;
mod queue;
mod tour;

use std::future::pending;
use std::process::Command;

use futures_util::future::{join_all, select_all};
use itertools::Itertools;
use raftstore_api::ErrorKind;
use raftstore_client::{Bytes, Client, Volume};
use tokio::select;
use tokio::sync::{mpsc, watch};

use crate::harness::{Cluster, finish};
use crate::samples::read_page;

const RECIPES: &str = "docs/using-keys/recipes.md";

fn start() -> (Cluster, Volume) {
    let cluster = Cluster::start(1);
    cluster.node(1).create_volume("demo", 3);
    let volume = cluster.client_of("demo", [1]);
    (cluster, volume)
}

#[test]
fn the_manual_shows_these_files() {
    for (page, file) in [
        ("docs/using-keys/client.md", include_str!("tour.rs")),
        (RECIPES, include_str!("configuration.rs")),
        (RECIPES, include_str!("discovery.rs")),
        (RECIPES, include_str!("election.rs")),
        (RECIPES, include_str!("queue.rs")),
    ] {
        assert!(read_page(page).contains(&format!("```rust\n{file}```")), "{page} lacks:\n{file}");
    }
}

#[test]
fn the_tour_of_the_client_runs() {
    let cluster = Cluster::start(1);
    let client = Client::new([cluster.address(1).parse().unwrap()], Default::default()).unwrap();
    finish(tour::tour(&client)).unwrap();
    assert_eq!(cluster.node(1).read("fruit", "colour/kiwi").unwrap(), "green");
}

#[test]
fn a_follower_sees_services_come_and_go() {
    let ((_cluster, volume), (copy, mut seen)) = (start(), watch::channel(None));
    let follow = configuration::follow(&volume, "services/", |keys| {
        _ = copy.send(Some(keys.keys().join(" ")))
    });
    let script = async {
        select! {
            _ = discovery::announce(&volume, "a:80") => unreachable!(),
            _ = seen.wait_for(|it| it.as_deref() == Some("services/web/a:80")) => {}
        }
        seen.wait_for(|it| it.as_deref() == Some("")).await.unwrap();
    };
    finish(async {
        select! {
            ended = follow => panic!("{ended:?}"),
            () = script => {}
        }
    });
}

#[test]
fn candidates_lead_one_after_another_and_a_former_leader_cannot_write() {
    let (_cluster, volume) = start();
    let work = async |token: u64| {
        election::put_as_leader(&volume, token, "token", token.to_string().as_bytes())
            .await
            .unwrap();
        volume.increment("terms", 1).await.unwrap();
        assert_eq!(volume.get("token").await.unwrap().unwrap().value, token.to_string());
        let stale = election::put_as_leader(&volume, token - 1, "token", b"").await.unwrap_err();
        assert_eq!(stale.kind(), Some(ErrorKind::PreconditionFailed));
    };
    finish(join_all([(); 3].map(|()| election::lead(&volume, &work))))
        .into_iter()
        .for_each(Result::unwrap);
    assert_eq!(finish(volume.increment("terms", 0)).unwrap(), 3);
}

#[test]
fn each_job_is_done_once_and_one_whose_worker_has_gone_is_done_by_another() {
    let ((_cluster, volume), (report, mut reports)) = (start(), mpsc::unbounded_channel());
    let jobs = (10..30).map(|number| Bytes::from(number.to_string())).collect_vec();
    let run = async |job| report.send(job).unwrap();
    finish(async {
        queue::push(&volume, jobs[0].clone()).await.unwrap();
        let hang = async |job| {
            run(job).await;
            pending().await
        };
        select! {
            ended = queue::work(&volume, hang) => panic!("{ended:?}"),
            taken = reports.recv() => assert_eq!(taken.unwrap(), jobs[0]),
        }
        let script = async {
            join_all(jobs[1..].iter().map(|job| queue::push(&volume, job.clone())))
                .await
                .into_iter()
                .for_each(Result::unwrap);
            let mut done = Vec::new();
            while done.len() < jobs.len() {
                done.extend(reports.recv().await);
            }
            done
        };
        select! {
            (ended, ..) = select_all([(); 3].map(|()| Box::pin(queue::work(&volume, &run)))) => panic!("{ended:?}"),
            done = script => assert_eq!(done.into_iter().sorted().collect_vec(), jobs),
        }
    });
}

#[test]
#[ignore = "needs python3"]
fn the_python_program_prints_what_the_manual_says() {
    let ((cluster, _), page) = (start(), read_page(RECIPES));
    let block = |language| {
        page.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap()
    };
    let program = block("python").replace("127.0.0.1:17010", &cluster.address(1));
    let output =
        Command::new("python3").args(["-c", &program]).env("no_proxy", "*").output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        block("text"),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
