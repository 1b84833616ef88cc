//! Runs real drivers and coordinators against real state machines, while a seed reorders, delays and loses their
//! steps, kills them, restarts partitions, starts rival drivers, and rolls partitions and the metadata back.

mod clients;
mod post;
mod steps;
mod watcher;
mod world;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use uuid::Uuid;

use super::*;
use crate::state::kv::hand_over::{Candidate, Driver, Rebuild};
use crate::state::metadata::HandOver;
use clients::{Kind, LETTERS, Marking};
use post::{Letter, Post};
use watcher::Watcher;
use world::{Metadata, World};

const STEPS: usize = 700;

/// What a task has to tell when it ends.
enum Ending {
    Nothing,
    Settled(HandOverId),
    Marked(usize, [Option<Outcome>; 2]),
    Rebuilt(HandOverId, RouteTable),
}

type Task<'a> = Pin<Box<dyn Future<Output = Ending> + 'a>>;

struct Run<'a> {
    post: &'a Post,
    random: Rng,
    world: World,
    /// In some runs, there is a watcher until a recovery.
    watcher: Option<Watcher>,
    tasks: Vec<Task<'a>>,
    /// Each batch, with the outcomes that any try at it has got.
    markings: Vec<(Marking, [Option<Outcome>; 2])>,
    /// Earlier states of the metadata, and of the partitions.
    past: Vec<(Metadata, BTreeMap<PartitionId, Vec<u8>>)>,
    /// The latest try at rebuilding the routes, until one has succeeded.
    rebuilding: Option<HandOverId>,
    tally: &'a mut BTreeMap<&'static str, usize>,
}

impl Run<'_> {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn new_id(&mut self) -> HandOverId {
        self.world.clock += 1;
        HandOverId(self.world.clock)
    }

    /// Records a split or a merge, if the random one fits, and starts its driver.
    fn begin_hand_over(&mut self) {
        let (id, table) = (self.new_id(), self.world.metadata.table.clone());
        let name = LETTERS[self.random.usize(..LETTERS.len())];
        let ((from, own), point) =
            (clients::owner(&table, name), self.world.scheme.point(name.as_bytes()).text());
        let previous = table.partitions.iter().take_while(|&&other| other != from).last();
        let (to, region, is_merge) =
            match previous.filter(|_| own.start() == point || self.random.bool()) {
                Some(&previous) => (previous, own, true),
                None => (PartitionId(id.0), Region::new(&point, own.end()), false),
            };
        let hand_overs = &mut self.world.metadata.hand_overs;
        if hand_overs
            .iter()
            .flat_map(|it| [it.transfer.from, it.transfer.to])
            .all(|busy| busy != from && busy != to)
        {
            let hand_over = HandOver {
                transfer: Transfer { id, from, to, region },
                is_merge,
                is_routed: false,
            };
            hand_overs.push(hand_over.clone());
            self.world.machines.entry(to).or_insert_with(|| world::open(self.world.scheme, to));
            self.drive(hand_over);
        }
    }

    fn drive(&mut self, HandOver { transfer, is_merge, is_routed }: HandOver) {
        let (crew, name) = (self.post, Uuid::from_u128(self.random.u128(..)));
        self.tasks.push(Box::pin(async move {
            let driver = Driver { transfer: &transfer, is_merge, crew };
            let is_activated = is_routed || driver.hand_over(name).await.is_ok();
            driver
                .settle(is_activated)
                .await
                .map_or(Ending::Nothing, |_| Ending::Settled(transfer.id))
        }));
    }

    fn mark(&mut self, number: usize) {
        if number == self.markings.len() {
            self.markings.push((Marking::random(&mut self.random, number), [None, None]));
        }
        let (marking, post) = (self.markings[number].0.clone(), self.post);
        let (table, random) =
            (self.world.metadata.table.clone(), Uuid::from_u128(self.random.u128(..)));
        self.tasks.push(Box::pin(async move {
            Ending::Marked(number, marking.send(post, &table, random).await)
        }));
    }

    fn settle_transactions(&mut self, partition: PartitionId) {
        let Reply::Chores(chores) = self.world.ask(partition, &Query::Chores) else {
            panic!("no chores")
        };
        self.post.chores.lock().extend(chores);
    }

    fn watch(&mut self, table: &RouteTable, max_weight: usize) {
        let answers = self.watcher.as_mut().map(|it| it.read(&self.world, table, max_weight));
        assert!(answers.into_iter().flatten().all(|is_whole| is_whole), "history has been lost");
    }

    /// Runs every task as far as it can go.
    fn poll(&mut self) {
        let post = self.post;
        for chore in std::mem::take(&mut *post.chores.lock()) {
            self.tasks.push(Box::pin(async move {
                chore.run(post).await;
                Ending::Nothing
            }));
        }
        for mut task in std::mem::take(&mut self.tasks) {
            match task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Pending => self.tasks.push(task),
                Poll::Ready(ending) => self.conclude(ending),
            }
        }
    }

    fn conclude(&mut self, ending: Ending) {
        match ending {
            Ending::Settled(id) => {
                let ended =
                    self.world.metadata.hand_overs.extract_if(.., |it| it.transfer.id == id).next();
                self.count(match ended {
                    Some(HandOver { is_routed: true, is_merge, .. }) => {
                        ["splits", "merges"][usize::from(is_merge)]
                    }
                    Some(_) => "called off",
                    None => "settled twice",
                });
            }
            Ending::Marked(number, outcomes) => {
                for (side, outcome) in
                    outcomes.into_iter().enumerate().filter(|(_, it)| it.is_some())
                {
                    if let Some(first) =
                        std::mem::replace(&mut self.markings[number].1[side], outcome.clone())
                    {
                        assert_eq!(
                            Some(first),
                            outcome,
                            "a repeat of {:?}",
                            self.markings[number].0
                        );
                        self.count("repeats");
                    }
                }
            }
            Ending::Rebuilt(id, table) if self.rebuilding == Some(id) => {
                (self.world.metadata, self.rebuilding) =
                    (Metadata { table, hand_overs: vec![] }, None);
            }
            Ending::Nothing | Ending::Rebuilt(..) => {}
        }
        self.world.prune();
    }

    /// Delivers a letter, or with a low `fault` loses it or its answer. One that is given up lingers.
    fn deliver(&mut self, fault: u8) {
        let mut letters = self.post.letters.lock();
        let Some(at) = self.random.choice(0..letters.len()) else { return };
        match fault {
            0..3 => letters[at].reply = None,
            3 => drop(letters.swap_remove(at)),
            4..95 if letters[at].reply.is_none() => {}
            _ => {
                let Letter { content, reply } = letters.swap_remove(at);
                let result = self.world.deliver(content);
                _ = reply.map(|it| it.send(result));
            }
        }
    }

    /// Delivers everything, with no fault.
    fn drain(&mut self) {
        self.poll();
        while !self.post.letters.lock().is_empty() || !self.post.chores.lock().is_empty() {
            self.deliver(u8::MAX);
            self.poll();
        }
    }

    fn churn(&mut self, has_markings: bool) {
        for _ in 0..STEPS {
            let partition = *self.random.choice(self.world.machines.keys()).unwrap();
            let under_way = self.random.choice(&self.world.metadata.hand_overs).cloned();
            match (self.random.u16(..400), under_way) {
                (0..6, _) | (6..30, None) => self.begin_hand_over(),
                (6..10, Some(hand_over)) => self.drive(hand_over),
                (30..90, _) => {
                    let write = clients::plain(&mut self.random, &self.world.metadata.table);
                    _ = self.world.deliver(write);
                }
                (90..98, _) if has_markings => self.mark(self.markings.len()),
                (98..110, _) if has_markings => {
                    let number = self.random.usize(..=self.markings.len());
                    self.mark(number)
                }
                (110..116, _) => self.settle_transactions(partition),
                (116, _) => self.world.reopen(partition, &self.world.snapshot(partition)),
                (117, _) => {
                    _ = self
                        .random
                        .choice(0..self.tasks.len())
                        .map(|at| drop(self.tasks.remove(at)))
                }
                (118..126, _) => {
                    let states =
                        self.world.machines.keys().map(|&id| (id, self.world.snapshot(id)));
                    self.past.push((self.world.metadata.clone(), states.collect()));
                    self.world.check_scan();
                }
                (126..136, _) if self.watcher.is_some() => {
                    let past = self.random.choice(&self.past).filter(|_| self.random.bool());
                    self.watch(&past.map_or(&self.world.metadata, |it| &it.0).table.clone(), 300);
                }
                _ => {
                    let fault = self.random.u8(..100);
                    self.deliver(fault);
                    self.world.check_names();
                }
            }
            self.poll();
        }
    }

    /// Lets everything end, and checks that all names are served, and that each batch was applied once.
    fn finish(&mut self) {
        for _ in 0..3 {
            self.world
                .machines
                .keys()
                .copied()
                .collect_vec()
                .into_iter()
                .for_each(|id| self.settle_transactions(id));
            self.drain();
            self.world.metadata.hand_overs.clone().into_iter().for_each(|it| self.drive(it));
            self.drain();
        }
        assert!(self.world.metadata.hand_overs.is_empty(), "a hand-over does not end");
        assert!(self.world.model.iter().all(|(name, held)| self.world.routed(name) == *held));
        self.world.check_scan();
        self.watch(&self.world.metadata.table.clone(), usize::MAX);
        if let Some(watcher) = &self.watcher {
            assert_eq!(watcher.seen, self.world.writes, "the watcher's events");
            self.count("watchers");
        }
        for number in 0..self.markings.len() {
            let Marking { marks, kind, .. } = self.markings[number].0.clone();
            let counts = marks.each_ref().map(|mark| self.world.count(mark));
            assert!(kind != Kind::Atomic || counts[0] == counts[1], "{marks:?} are torn");
            self.mark(number);
            self.drain();
            assert_eq!(
                marks.each_ref().map(|it| self.world.count(it)),
                [1, u8::from(kind != Kind::Single)],
                "{marks:?}"
            );
        }
    }

    /// Stops everything, takes some partitions and perhaps the metadata back, and rebuilds the routes.
    fn recover(&mut self) {
        self.tasks.clear();
        self.post.letters.lock().clear();
        // A node deletes a partition only once the metadata's record of that is safe on its disk.
        let is_possible = |it: &&(Metadata, _)| {
            it.0.partitions().iter().all(|id| self.world.machines.contains_key(id))
        };
        let possible = self.past.iter().filter(is_possible).collect_vec();
        if let Some((metadata, _)) = self.random.choice(possible).filter(|_| self.random.bool()) {
            self.world.metadata = metadata.clone();
            self.world.prune();
        }
        let mut intact = Vec::new();
        for id in self.world.metadata.partitions() {
            let states = self.past.iter().filter_map(|(_, states)| states.get(&id)).collect_vec();
            match self.random.choice(states).filter(|_| self.random.bool()) {
                Some(state) => self.world.reopen(id, state),
                None => intact.extend(
                    LETTERS
                        .into_iter()
                        .filter_map(|name| Some((name, self.world.served(id, name)?))),
                ),
            }
        }
        let owners = |name: &&str| {
            self.world.machines.keys().filter_map(|&id| self.world.served(id, name)).count()
        };
        for owners in LETTERS.iter().map(owners).collect_vec() {
            self.count(["no owner", "one owner", "two owners"][owners.min(2)]);
        }
        self.rebuild();
        if let Some(mut watcher) = self.watcher.take() {
            let answers = watcher.read(&self.world, &self.world.metadata.table, 1);
            assert!(
                answers.contains(&false) && !answers.contains(&true),
                "a position from before a recovery is served"
            );
        }
        self.world.accept_losses();
        self.world.check_names();
        for (name, held) in intact {
            assert_eq!(
                self.world.routed(name),
                held,
                "{name} was in a partition that has lost nothing"
            );
        }
    }

    fn rebuild(&mut self) {
        let Metadata { table, hand_overs } = self.world.metadata.clone();

        let routed = table.starts().into_iter().map(|(start, id)| (id, start, true));
        let spares = hand_overs.iter().filter(|it| it.has_unrouted_spare());
        let all = routed
            .chain(spares.map(|it| (it.spare(), it.transfer.region.start().to_owned(), false)))
            .collect_vec();
        self.rebuilding = Some(HandOverId::default());
        while self.rebuilding.is_some() {
            if self.tasks.is_empty() || self.random.u8(..40) == 0 {
                let candidate =
                    |(id, start, is_routed)| Candidate { id, start, is_routed, is_extinct: false };
                let (id, scheme, crew) = (self.new_id(), self.world.scheme, self.post);
                let candidates = all.iter().cloned().map(candidate).collect();
                let rebuild =
                    Rebuild { id, scheme, candidates, recoveries: 1, has_handed_over: true };
                self.rebuilding = Some(id);
                self.tasks.push(Box::pin(async move {
                    rebuild
                        .run(crew, drop)
                        .await
                        .map_or(Ending::Nothing, |table| Ending::Rebuilt(id, table))
                }));
            }
            let fault = self.random.u8(..100);
            self.deliver(fault);
            self.poll();
        }
    }
}

/// Plays a script from each seed, and checks that enough of each thing has happened to show anything.
fn simulate(seeds: u64, script: fn(&mut Run), expected: &[&str]) {
    let mut tally = BTreeMap::new();
    for seed in 0..seeds {
        println!("seed {seed}");
        let (post, mut world) =
            (Post::default(), World::new([Scheme::Hash, Scheme::Range][seed as usize % 2]));
        let (random, (tasks, markings, past, rebuilding)) =
            (Rng::with_seed(seed), Default::default());
        let watcher = (seed % 3 > 0).then(|| Watcher::start(&mut world));
        script(&mut Run {
            post: &post,
            random,
            world,
            watcher,
            tasks,
            markings,
            past,
            rebuilding,
            tally: &mut tally,
        });
    }
    println!("{tally:?}");
    assert!(
        expected.iter().all(|what| tally.get(what) > Some(&20)),
        "too little has happened: {tally:?}"
    );
}

#[test]
fn each_name_has_one_owner_and_each_request_applies_once_whatever_step_of_a_hand_over_fails() {
    let script = |run: &mut Run| {
        run.churn(true);
        run.finish();
    };
    simulate(60, script, &["splits", "merges", "called off", "repeats", "watchers"]);
}

#[test]
fn after_a_recovery_each_name_has_one_owner_and_intact_partitions_have_lost_nothing() {
    let script = |run: &mut Run| {
        run.churn(false);
        run.recover();
        run.churn(false);
        run.finish();
    };
    simulate(40, script, &["no owner", "two owners"]);
}
