//! The network of the simulation: every step, request and reading is a letter, which a seed delivers or loses.

use std::future::ready;

use parking_lot::Mutex;
use raftstore::{Bytes, Error, RequestId};
use tokio::sync::oneshot;

use super::*;
use crate::state::kv::hand_over::{self, Crew, Reading};

/// How many rounds of waiting a transaction has time for.
const MAX_ROUNDS: u32 = 8;

#[derive(Clone)]
pub(super) enum Content {
    Command(PartitionId, Bytes, Option<RequestId>),
    Query(PartitionId, Bytes),
    Route(HandOverId),
}

pub(super) struct Letter {
    pub(super) content: Content,
    /// `None` once the sender has given up. The letter may still arrive, even much later.
    pub(super) reply: Option<oneshot::Sender<Result<Reply, Error>>>,
}

#[derive(Default)]
pub(super) struct Post {
    pub(super) letters: Mutex<Vec<Letter>>,
    pub(super) chores: Mutex<Vec<Chore>>,
}

impl Post {
    pub(super) async fn mail(&self, content: Content) -> Result<Reply, Error> {
        let (reply, replied) = oneshot::channel();
        self.letters.lock().push(Letter { content, reply: Some(reply) });
        replied.await.unwrap_or(Err(Error::OutcomeUnknown))
    }
}

impl Crew for Post {
    async fn send(
        &self,
        to: PartitionId,
        id: HandOverId,
        step: hand_over::Step,
    ) -> Result<hand_over::Standing, Error> {
        let command = Content::Command(to, Write::encode(Action::HandOver(id, step)), None);
        for _ in 0..2 {
            if let Ok(Reply::HandOver(standing)) = self.mail(command.clone()).await {
                return Ok(standing);
            }
        }
        Err(Error::OutcomeUnknown)
    }

    async fn read(&self, of: &Transfer, is_first: bool) -> Option<Reading> {
        let query = format::encode(&Query::Parcel { of: of.clone(), is_first });
        let Ok(Reply::Parcel(reading)) = self.mail(Content::Query(of.from, query.into())).await
        else {
            return None;
        };
        reading
    }

    async fn route(&self, id: HandOverId) -> Result<(), Error> {
        self.mail(Content::Route(id)).await.map(drop)
    }

    async fn pause(&self, _: u32) {}
}

impl Courier for Post {
    fn send(
        &self,
        to: PartitionId,
        id: TransactionId,
        step: Step,
    ) -> impl Future<Output = Result<Standing, Error>> + Send {
        let if_deleted = step.answer_of_deleted();
        let command = Content::Command(to, Write::encode(Action::Transaction(id, step)), None);
        async move {
            match self.mail(command).await {
                Ok(Reply::Transaction(standing)) => Ok(standing),
                Ok(other) => panic!("{other:?}"),
                Err(Error::Removed) => Ok(if_deleted),
                Err(error) => Err(error),
            }
        }
    }

    fn pause(&self, round: u32) -> impl Future<Output = bool> + Send {
        ready(round < MAX_ROUNDS)
    }

    fn defer(&self, chore: Chore) {
        self.chores.lock().push(chore);
    }
}
