//! A batch of small commands with large replies does not hold all of those replies in memory at once.

use std::io::Read;
use std::sync::Arc;

use super::world::{MIB, answer, steady};
use crate::{BoxError, Bytes, Command, PartitionConfig, Snapshot, StateMachine};

/// Answers the command `large` with a mebibyte. It answers any other command with the highest number of
/// large replies that have been in memory at once.
struct LargeReplier {
    large: Arc<[u8]>,
    most_alive: usize,
}

impl StateMachine for LargeReplier {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        self.most_alive = self.most_alive.max(Arc::strong_count(&self.large) - 1);
        Ok(match command.data() {
            b"large" => Bytes::from_owner(Arc::clone(&self.large)),
            _ => self.most_alive.to_string().into(),
        })
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(Vec::new().into())
    }

    fn restore(&mut self, _: &mut dyn Read) -> Result<(), BoxError> {
        Ok(())
    }
}

#[tokio::test]
async fn large_replies_do_not_pile_up_in_a_batch_and_each_reaches_its_caller() {
    let world = steady(1).start().await;
    let machine = LargeReplier { large: vec![0; MIB].into(), most_alive: 0 };
    let replica = world.server(1).create_partition(PartitionConfig::bootstrap(9, [1]), machine);
    let replica = replica.await.unwrap();
    // The small commands come first, so that the apply batches have grown when the large ones arrive.
    for command in [["small"; 2000], ["large"; 2000]].concat() {
        drop(replica.submit(command.into()));
    }
    let most_alive = answer(replica.submit("count".into())).await.unwrap();
    assert!(str::from_utf8(&most_alive).unwrap().parse::<u32>().unwrap() < 10, "{most_alive:?}");

    let commands = ["large", "small"].repeat(50);
    let calls: Vec<_> = commands.iter().map(|&command| replica.submit(command.into())).collect();
    for (command, call) in commands.into_iter().zip(calls) {
        assert_eq!(answer(call).await.unwrap().len() == MIB, command == "large");
    }
}
