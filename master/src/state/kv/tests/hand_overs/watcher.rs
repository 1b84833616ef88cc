//! A watcher of the simulation, which reads by routes of any age.

use raftstore::Bytes;

use super::post::Content;
use super::*;

/// The values that each key has had, in order, with `None` for a deletion.
pub(super) type Writes = BTreeMap<String, Vec<Option<Bytes>>>;

#[derive(Default)]
pub(super) struct Watcher {
    frontier: Frontier,
    /// What it has seen of the keys that are one of the [`LETTERS`].
    pub(super) seen: Writes,
}

impl Watcher {
    pub(super) fn start(world: &mut World) -> Self {
        let (mut watcher, table) = (Self::default(), world.metadata.table.clone());
        for (slot, &partition) in (0..).zip(&table.partitions) {
            let watch = Write::encode(Action::Watch(table.region(slot)));
            let Ok(Reply::Position(last)) = world.deliver(Content::Command(partition, watch, None))
            else {
                panic!("history is not on")
            };
            watcher.frontier.raise(&table.region(slot), last);
        }
        watcher
    }

    /// Reads a page from each partition that has what the routes say. Returns whether each one had the history.
    pub(super) fn read(
        &mut self,
        world: &World,
        table: &RouteTable,
        max_weight: usize,
    ) -> Vec<bool> {
        let mut answers = Vec::new();
        for (slot, &partition) in
            (0..).zip(&table.partitions).filter(|(_, id)| world.machines.contains_key(id))
        {
            for (piece, after) in self.frontier.pieces(&table.region(slot)).collect_vec() {
                let scan = ChangeScan { span: Span::new(None, None), after, max_weight };
                match world.ask(partition, &Query::Changes(piece.clone(), scan)) {
                    Reply::Changes(page) => {
                        for change in page.changes.into_iter().filter(|it| it.key.len() == 1) {
                            self.seen.entry(change.key).or_default().push(change.value);
                        }
                        self.frontier.raise(&piece, page.through);
                        answers.push(true);
                    }
                    Reply::NoHistory => answers.push(false),
                    other => assert_eq!(other, Reply::WrongRoute),
                }
            }
        }
        answers
    }
}
