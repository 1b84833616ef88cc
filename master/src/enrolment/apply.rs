//! An empty folder's side of getting a seat.
//!
//! A founder whose folder is empty cannot tell a first start from a lost disk. So it founds only
//! once every other founder has said that there is no cluster yet. No cluster can be founded until
//! all its founders have done so, and once there is one, any node of it says so and is asked for
//! admission like any other.

use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Application, Caller, Greeting, JOIN_ROUTE, Seat, Verdict};
use crate::address::Address;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What a node that is in no cluster says of itself.
#[derive(Clone, Debug)]
pub(crate) struct Lobby {
    pub(crate) reason: String,
    /// The cluster that it is waiting to found, or to be replaced in.
    cluster_id: Option<String>,
    is_founding: bool,
    /// A node of that cluster which has come looking. The other founders may all be gone.
    visitor: Option<Address>,
}

impl Lobby {
    pub(crate) fn waiting(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), cluster_id: None, is_founding: false, visitor: None }
    }

    pub(crate) fn hear(&mut self, greeting: Greeting) {
        if self.cluster_id == Some(greeting.cluster_id) {
            self.visitor = Some(greeting.from.address);
        }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match self.cluster_id.clone().filter(|_| self.is_founding) {
            Some(cluster_id) => Verdict::Founding { cluster_id },
            None => Verdict::Refused("it is not serving a cluster".to_owned()),
        }
    }
}

pub(crate) struct Applicant<'a> {
    pub(crate) application: Application,
    /// The other founders, or the nodes to join through.
    pub(crate) contacts: &'a [Address],
    /// A founder's seat, should there be no cluster yet.
    pub(crate) founder: Option<Seat>,
    /// The seat that it gives up, if its folder is an older copy.
    pub(crate) former: Option<&'a Seat>,
    pub(crate) caller: &'a Caller,
    /// How often a cluster greets its silent nodes.
    pub(crate) greeting_interval: Duration,
}

impl Applicant<'_> {
    /// Asks until it has a seat, and says in the lobby why it has none.
    pub(crate) async fn apply(self, lobby: &watch::Sender<Lobby>) -> Seat {
        let founding = self.founder.as_ref().map(Seat::cluster_id);
        lobby.send_modify(|lobby| {
            lobby.cluster_id = self.former.map(Seat::cluster_id).or(founding.clone());
            lobby.is_founding = founding.is_some();
        });
        let standing = match self.former {
            Some(_) => "the node's data folder is an older copy, so the node waits to be replaced",
            None => "the node is not in a cluster yet",
        };
        if self.contacts.is_empty() {
            // It has nobody to ask, but nodes that had joined it would come looking.
            let mut news = lobby.subscribe();
            _ = timeout(
                self.greeting_interval * 3 / 2,
                news.wait_for(|lobby| lobby.visitor.is_some()),
            )
            .await;
        }
        let mut pause = FIRST_PAUSE;
        loop {
            let visitor = lobby.borrow().visitor.clone();
            let contacts = self.contacts.iter().chain(&visitor).unique().collect_vec();
            let ask = |&contact| self.caller.exchange(contact, JOIN_ROUTE, &self.application);
            let verdicts = join_all(contacts.iter().map(ask)).await;
            let is_refused = verdicts.iter().any(|verdict| match verdict {
                Ok(verdict) => matches!(verdict, Verdict::Refused(_)),
                Err(error) => !error.is::<ureq::Error>(),
            });
            let mut obstacles = Vec::new();
            for (contact, verdict) in contacts.into_iter().zip(verdicts) {
                obstacles.push(match (verdict, &founding) {
                    (Ok(Verdict::Admitted(seat)), _) => return seat,
                    (Ok(Verdict::Founding { cluster_id }), Some(ours)) if cluster_id == *ours => continue,
                    (Ok(Verdict::Founding { cluster_id }), Some(ours)) => format!(
                        "{contact} is founding {cluster_id:?}, and this node {ours:?}: give them the same --peers and --cluster-name"
                    ),
                    (Ok(Verdict::Founding { .. }), None) => format!("{contact} is still founding its cluster"),
                    (Ok(Verdict::Refused(reason)), _) => {
                        format!("{contact} does not admit it: {}", reason.replace(char::is_control, " "))
                    }
                    (Err(_), _) if !self.contacts.contains(contact) => continue,
                    (Err(error), _) => format!("{contact} cannot be asked: {error}"),
                });
            }
            if let Some(seat) = self.founder.as_ref().filter(|_| obstacles.is_empty()) {
                return seat.clone();
            }
            let reason = format!("{standing}; {}", obstacles.iter().join("; "));
            if lobby.borrow().reason != reason {
                if is_refused {
                    warn!("{reason}")
                } else {
                    info!("{reason}")
                }
                lobby.send_modify(|lobby| lobby.reason = reason);
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
