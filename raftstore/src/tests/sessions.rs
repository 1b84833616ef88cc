//! Sessions: order and exactly-once under faults, refusals, and how a session ends.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::ledger::{Kind, numbers, padded};
use super::typed::Words;
use super::world::{MAIN, World, answer, each_kind, quick, retry, steady};
use crate::testkit::{Cluster, wait_until};
use crate::{Bytes, Config, Consistency, Error, MAX_BYTES, SessionId};

async fn list(world: &World, node: u64) -> Vec<u64> {
    let partition = world.server(node).locate(MAIN);
    numbers(&retry(|| partition.query(Bytes::new())).await)
}

#[tokio::test]
async fn pipelined_commands_apply_once_and_in_order_through_crashes_cuts_and_snapshots() {
    each_kind(async |kind| {
        let patient = |_, config: Config| config.session_timeout(Duration::from_secs(100));
        let mut world = quick(4).kind(kind).tune(patient).start().await;
        let session = answer(world.server(4).locate(MAIN).session()).await.unwrap();
        let (mut random, mut replies) = (fastrand::Rng::with_seed(kind as u64), Vec::new());
        for round in 0..6 {
            let leader = world.leader(MAIN).await;
            let next = replies.len() as u64;
            replies.extend(
                (next..next + 200).map(|it| session.submit(padded(it, random.usize(8..200)))),
            );
            if round % 2 == 0 {
                world.crash(leader).await;
                world.restart(leader).await;
            } else {
                world.cut_off(leader);
                let successor = world.partition(world.leader(MAIN).await, MAIN);
                answer(successor.truncate(successor.applied_index())).await.unwrap();
                world.heal(leader);
            }
        }
        let mut last = None;
        for reply in replies {
            // Each reply is the list's length. Only an on-disk machine may have lost one.
            match answer(reply).await {
                Ok(reply) => assert!(last.replace(reply.clone()) != Some(reply)),
                Err(error) => assert_eq!((error, kind), (Error::ReplyLost, Kind::OnDisk)),
            }
        }
        assert_eq!(list(&world, 4).await, Vec::from_iter(0..1200));
        answer(session.close()).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_session_goes_on_after_all_replicas_have_restarted_from_their_saved_state() {
    each_kind(async |kind| {
        let mut world = quick(4).kind(kind).start().await;
        let session = answer(world.server(4).locate(MAIN).session()).await.unwrap();
        let (index, _) = answer(session.submit_indexed(padded(1, 8))).await.unwrap();
        for node in 1..=3 {
            answer(world.main(node).wait_applied(index)).await.unwrap();
            answer(world.main(node).truncate(index)).await.unwrap();
        }
        for node in 1..=3 {
            world.crash(node).await;
        }
        let second = session.submit(padded(2, 8));
        for node in 1..=3 {
            world.restart(node).await;
        }
        answer(second).await.unwrap();
        assert_eq!(list(&world, 4).await, [1, 2]);
    })
    .await;
}

#[tokio::test]
async fn a_refused_command_ends_the_session_so_that_no_later_one_leaves_a_hole() {
    let world = steady(3).start().await;
    let session = answer(world.main(2).session()).await.unwrap();
    let [before, refused, after] =
        [8, MAX_BYTES + 1, 8].map(|bytes| session.submit(padded(bytes as u64, bytes)));
    answer(before).await.unwrap();
    assert_eq!(refused.await, Err(Error::TooLarge(MAX_BYTES + 1)));
    assert!(
        matches!(after.await, Err(Error::SessionEnded(cause)) if cause.contains("over the limit"))
    );
    assert_eq!(list(&world, 1).await, [8]);
}

#[tokio::test]
async fn only_the_unanswered_commands_of_a_session_count_against_the_budget() {
    // The partition's quarter holds fewer than 16 commands.
    const BYTES: usize = 1 << 10;
    let small = |_, config: Config| config.workers(1).request_bytes(64 * BYTES as u64);
    let mut world = steady(4).tune(small).start().await;
    let session = answer(world.server(4).locate(MAIN).session()).await.unwrap();
    let mut previous = session.submit(padded(0, 8));
    for number in 1..100 {
        let next = session.submit(padded(number, BYTES));
        answer(std::mem::replace(&mut previous, next)).await.unwrap();
    }
    world.cut_off(4);
    let mut unanswered = (0..16).map(|number| session.submit(padded(number, BYTES)));
    let mut context = Context::from_waker(Waker::noop());
    let refusal = Poll::Ready(Err(Error::Overloaded));
    assert!(unanswered.any(|reply| pin!(reply).poll(&mut context) == refusal));
}

#[tokio::test]
async fn an_idle_session_does_not_keep_a_large_command_that_has_been_answered() {
    let patient = |_, config: Config| config.session_timeout(Duration::from_secs(3600));
    let world = steady(4).tune(patient).start().await;
    let session = answer(world.server(4).locate(MAIN).session()).await.unwrap();
    let command = padded(1, 64 << 10);
    answer(session.submit(command.clone())).await.unwrap();
    wait_until("the command is dropped", async || command.is_unique()).await;
}

#[tokio::test]
async fn the_machine_is_told_when_a_session_is_closed_dropped_or_silent_and_an_idle_one_lives_on() {
    let brief = |node: crate::NodeId, config: Config| match node.0 {
        2 => config.session_timeout(Duration::from_millis(500)),
        _ => config.session_timeout(Duration::from_secs(4)),
    };
    let mut cluster = Cluster::start_with(2, brief, |_| Ok(Words::default())).await;
    cluster.bootstrap(7, [1]).await;
    let here = cluster.server(1).typed::<Words>(7);
    let ended = async |id: SessionId| {
        let has_ended =
            async || here.read(Consistency::Stale, move |it| it.ended.contains(&id)).await.unwrap();
        wait_until("the machine is told", has_ended).await
    };
    let idle = answer(here.session()).await.unwrap();
    let (closed, dropped) = (here.session().await.unwrap(), here.session().await.unwrap());
    let (closed_id, dropped_id) = (closed.id(), dropped.id());
    let last_word = dropped.submit(&"last".to_owned());
    drop(dropped);
    closed.close().await.unwrap();
    assert!(here.read(Consistency::Stale, move |it| it.ended.contains(&closed_id)).await.unwrap());
    assert_eq!(last_word.await, Ok(1));
    ended(dropped_id).await;

    let silent = answer(cluster.server(2).typed::<Words>(7).session()).await.unwrap();
    cluster.cut_off(2);
    ended(silent.id()).await;
    cluster.heal(2);
    assert!(matches!(answer(silent.submit(&"late".to_owned())).await, Err(Error::SessionEnded(_))));

    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(idle.submit(&"alive".to_owned()).await, Ok(2));
    assert_eq!(here.read(Consistency::Stale, |it| it.last_session).await, Ok(Some(idle.id())));
}
