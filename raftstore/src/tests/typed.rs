//! Typed machines and their handles.

use std::collections::HashMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::world::answer;
use crate::testkit::Cluster;
use crate::{Command, Consistency, Error, Index, SessionId, StateMachine, Typed, TypedMachine};

/// Counts words, and answers how many it has seen. The empty word only asks.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Words {
    pub(super) counts: HashMap<String, u64>,
    pub(super) last_session: Option<SessionId>,
    pub(super) ended: Vec<SessionId>,
}

impl TypedMachine for Words {
    type Command = String;
    type Reply = u64;

    fn apply(&mut self, word: String, entry: &Command) -> u64 {
        *self.counts.entry(word).or_default() += 1;
        self.last_session = entry.session();
        self.counts.values().sum()
    }

    fn query(&self, word: String) -> Option<u64> {
        word.is_empty().then(|| self.counts.values().sum())
    }

    fn on_session_end(&mut self, session: SessionId, _: &Command) {
        self.ended.push(session);
    }
}

/// Defines a machine that keeps its last command.
macro_rules! keeper {
    ($name:ident, $command:ty) => {
        #[derive(Default, Serialize, Deserialize)]
        struct $name(Option<$command>);

        impl TypedMachine for $name {
            type Command = $command;
            type Reply = ();

            fn apply(&mut self, command: $command, _: &Command) {
                self.0 = Some(command);
            }
        }
    };
}

#[derive(Serialize, Deserialize)]
enum Old {
    Put { key: String },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum New {
    Clear,
    #[serde(alias = "Put")]
    Set {
        #[serde(default)]
        ttl: u32,
        key: String,
    },
}

/// A value that is written, and cannot be read back.
#[derive(Serialize, Deserialize)]
struct Lopsided {
    #[serde(skip_serializing)]
    _needed: u8,
}

keeper!(OldKeeper, Old);
keeper!(NewKeeper, New);
keeper!(LopsidedKeeper, Lopsided);
keeper!(OptionKeeper, Option<u8>);
keeper!(PatchKeeper, Option<Option<u8>>);

#[tokio::test]
async fn typed_calls_work_from_a_node_with_no_replica_and_reads_on_a_follower_see_their_writes() {
    let mut cluster = Cluster::start(4, |_| Ok(Words::default())).await;
    cluster.bootstrap(7, [1, 2, 3]).await;
    let [near, far] = [3, 4].map(|node| cluster.server(node).typed::<Words>(7));
    let count = |words: &Words| words.counts.get("a").copied();
    let (index, reply) = answer(far.submit_indexed(&"a".to_owned())).await.unwrap();
    assert_eq!((reply, near.read(Consistency::After(index), count).await), (1, Ok(Some(1))));

    let leader = cluster.leader(7).await;
    let under_way = far.submit(&"a".to_owned());
    cluster.crash(leader).await;
    assert_eq!(answer(under_way).await, Ok(2));
    cluster.restart(leader).await;
    let near = cluster.server(3).typed::<Words>(7);
    assert_eq!(near.read(Consistency::Linearizable, count).await, Ok(Some(2)));
    assert_eq!(far.query(&String::new()).await, Ok(2));
    assert_eq!(far.read(Consistency::Stale, count).await, Err(Error::NotLocal));
}

#[tokio::test]
async fn no_misuse_of_a_typed_partition_stops_it() {
    let mut cluster = Cluster::start(1, |_| Ok(Words::default())).await;
    cluster.bootstrap(7, [1]).await;
    let (words, other) =
        (cluster.server(1).typed::<Words>(7), cluster.server(1).typed::<NewKeeper>(7));
    assert_eq!(other.submit(&New::Clear).await, Err(Error::WrongMachine(NewKeeper::name().into())));
    assert!(matches!(other.session().await, Err(Error::WrongMachine(_))));
    assert!(matches!(other.read(Consistency::Stale, |_| ()).await, Err(Error::WrongMachine(_))));
    assert!(cluster.submit(7, "plain bytes").await.starts_with(b"refused"));
    assert!(
        matches!(words.query(&"a".to_owned()).await, Err(Error::QueryFailed(it)) if it.contains("submit it"))
    );
    let panics = words.read(Consistency::Stale, |words| words.ended[0]).await;
    assert!(matches!(panics, Err(Error::QueryFailed(_))));
    assert!(matches!(
        Typed::<LopsidedKeeper>::encode(&Lopsided { _needed: 1 }),
        Err(Error::BadValue(_))
    ));
    assert_eq!(words.submit(&"a".to_owned()).await, Ok(1));
}

#[test]
fn a_command_type_can_grow_and_one_that_does_not_fit_stops_the_machine() {
    let entry = |bytes| Command::new(Index(1), SystemTime::UNIX_EPOCH, bytes);
    let old = Typed::<OldKeeper>::encode(&Old::Put { key: "k".into() }).unwrap();
    assert_eq!(old, b"\xd9\xd9\xf7\xa1\x63Put\xa1\x63key\x61k"[..]);
    let mut new = NewKeeper::default();
    StateMachine::apply(&mut new, &entry(old)).unwrap();
    assert_eq!(new.0, Some(New::Set { ttl: 0, key: "k".into() }));

    let clear = entry(Typed::<NewKeeper>::encode(&New::Clear).unwrap());
    let error = StateMachine::apply(&mut OldKeeper::default(), &clear).unwrap_err().to_string();
    assert!(error.contains("OldKeeper` cannot decode a command"), "{error}");
}

#[test]
fn a_value_that_would_be_read_as_another_is_neither_a_command_nor_a_snapshot() {
    let encode = Typed::<PatchKeeper>::encode;
    assert!(encode(&None).is_ok() && encode(&Some(Some(0xf6))).is_ok());
    assert!(matches!(encode(&Some(None)), Err(Error::BadValue(it)) if it.contains("use an enum")));

    let is_saved = |machine: &mut dyn StateMachine| {
        machine.snapshot().unwrap().write_to(&mut Vec::new()).is_ok()
    };
    assert!(is_saved(&mut OptionKeeper(None)));
    assert!(!is_saved(&mut OptionKeeper(Some(None))));
    assert!(!is_saved(&mut LopsidedKeeper(Some(Lopsided { _needed: 1 }))));
}

#[tokio::test]
async fn a_reply_that_would_be_read_as_another_is_reported_lost() {
    #[derive(Serialize, Deserialize)]
    struct Vague;

    impl TypedMachine for Vague {
        type Command = bool;
        type Reply = Option<()>;

        fn apply(&mut self, is_some: bool, _: &Command) -> Option<()> {
            is_some.then_some(())
        }
    }

    let mut cluster = Cluster::start(1, |_| Ok(Vague)).await;
    cluster.bootstrap(7, [1]).await;
    let vague = cluster.server(1).typed::<Vague>(7);
    assert_eq!(vague.submit(&true).await, Err(Error::ReplyLost));
    assert_eq!(vague.submit(&false).await, Ok(None));
}

#[tokio::test]
async fn a_machine_of_the_same_name_in_another_module_is_refused() {
    keeper!(Words, u8);
    let mut cluster = Cluster::start(1, |_| Ok(self::Words::default())).await;
    cluster.bootstrap(7, [1]).await;
    let refused = cluster.server(1).typed::<Words>(7).submit(&1).await;
    assert!(matches!(refused, Err(Error::WrongMachine(_))), "{refused:?}");
}
